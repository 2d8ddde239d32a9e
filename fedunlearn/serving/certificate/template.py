"""The certificate's HTML. It loads nothing, runs no script, and fits one sheet of A4 or US Letter."""

PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{{ title }}, request {{ request.id }}</title>
<style>
@page { margin: 13mm 15mm; }
html { font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff; }
body { max-width: 50rem; margin: 2.5rem auto; padding: 0 1.25rem; overflow-wrap: anywhere; }
h1 { font-size: 1.8rem; margin: 0; }
h2 { font-size: 1.05rem; margin: 1rem 0 .3rem; padding-top: .45rem; border-top: 1px solid #bbb; break-after: avoid; }
p, ul, dl { margin: .25rem 0; }
ul { padding-left: 1.2rem; }
dl { display: grid; grid-template-columns: 9rem 1fr; gap: .05rem .8rem; }
dt, .issued { color: #555; }
dd { margin: 0; }
code { font: .88em ui-monospace, monospace; }
p code { display: inline-block; }
.summary { font-size: 1.15rem; margin-top: .7rem; }
.warning { border: 2px solid #1a1a1a; padding: .4rem .7rem; margin-top: .6rem; font-weight: 600; }
@media (max-width: 30rem) { dl { grid-template-columns: 1fr; } }
@media print { html { font-size: 8.4pt; line-height: 1.33; } body { max-width: none; margin: 0; padding: 0; } }
</style>
</head>
<body>
<h1>{{ title }}</h1>
<p class="issued">Issued on {{ issued }} by the operator of training run <code>{{ request.run }}</code>.</p>
{% for sentence in warnings %}<p class="warning">{{ sentence }}</p>{% endfor %}
<p class="summary">{{ summary }}</p>

<h2>What was asked</h2>
<dl>
<dt>To forget</dt><dd>{{ asked }}</dd>
{% if hashes %}<dt>Recorded as</dt><dd><code>{{ hashes }}</code></dd>{% endif %}
<dt>Reference</dt><dd><bdi>{{ request.reference or "None was given." }}</bdi></dd>
<dt>Asked</dt><dd>{{ asked_at }}, by {{ request.asked_by }}, as request <code>{{ request.id }}</code></dd>
<dt>Finished</dt><dd>{{ finished_at }}</dd>
</dl>
{% for heading, sentences in sections.items() %}
<h2>{{ heading }}</h2>
<ul>{% for sentence in sentences %}<li>{{ sentence }}</li>{% endfor %}</ul>
{% endfor %}
<h2>How to check this</h2>
<p>This file holds the signed receipt, and is signed as a whole with Ed25519. Get the run's public key from its
operator, and run <code>fedunlearn verify FILE.html --public-key public-key.pem</code>.
{% if request.target.subjects %}Add <code>--subject ID --id-key id-key</code> to check whom it is about.{% endif %}
With only the printed page, <code>fedunlearn verify RUN --head HASH</code> shows that the run has this receipt.</p>
<dl>
<dt>Receipt's hash</dt><dd><code>{{ digest }}</code></dd>
<dt>Public key</dt><dd><code>{{ public_key }}</code></dd>
<dt>Model before</dt><dd><code>{{ request.model_before }}</code></dd>
<dt>Model after</dt><dd><code>{{ request.model_after }}</code></dd>
</dl>
<script type="application/json" id="receipt">{{ receipt | tojson }}</script>
</body>
</html>
"""
