"""The template of the report's page. It is a Python file because Flower's bundles carry no HTML."""

PAGE = """\
{%- macro table(rows, label) %}
<div class="scroll" tabindex="0" role="region" aria-label="{{ label }}"><table>
<thead><tr>{% for cell in rows[0] %}<th scope="col">{{ cell }}</th>{% endfor %}</tr></thead>
<tbody>{% for row in rows[1:] %}
<tr><th scope="row">{{ row[0] }}</th>{% for cell in row[1:] %}<td class="{{ cell | tone }}">{{ cell }}</td>{% endfor %}</tr>
{%- endfor %}</tbody></table></div>
{%- endmacro -%}
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Forgetting {{ study.target }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1f24; background: #fff; max-width: 72rem; margin: 0 auto;
       padding: 1.25rem; overflow-wrap: break-word; print-color-adjust: exact; }
h1 { font-size: 1.6rem; margin: 0; } h2 { font-size: 1.15rem; margin: 2rem 0 .25rem; break-after: avoid; }
h3 { font-size: 1rem; margin: 1rem 0 0; break-after: avoid; }
p { max-width: 48rem; margin: .4rem 0; } .aside, figcaption { color: #555c66; font-size: .875rem; }
#verdict { border-left: 5px solid #1f5fa8; background: #f3f6fa; padding: .6rem 1rem; margin: 1rem 0; }
#verdict p:first-child { font-size: 1.15rem; font-weight: 600; }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(20rem, 100%), 1fr)); gap: 1.25rem; }
figure { margin: 0; break-inside: avoid; } svg { width: 100%; height: auto; }
.scroll { overflow-x: auto; margin: .5rem 0; }
table { border-collapse: collapse; font-size: .875rem; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .6rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #e1e4e8; }
th:first-child { text-align: left; position: sticky; left: 0; background: #fff; max-width: 40vw; white-space: normal; }
tr { break-inside: avoid; } .good { color: #1b6b34; } .bad { color: #b3261e; font-weight: 600; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; font-size: .75rem; } summary { cursor: pointer; }
@media print {
  body { font-size: 10pt; padding: 0; } .scroll { overflow: visible; } table { font-size: 7.5pt; }
  th, td { white-space: normal; padding: .15rem .3rem; } .charts { grid-template-columns: 1fr 1fr; }
}
</style>
<h1>Forgetting {{ study.target }}</h1>
<p class="aside">Scenario: {{ study.scenario }}. Seeds: {{ study.seeds | map(attribute="seed") | join(", ") }}.</p>
<section id="verdict">{% for line in verdict %}<p>{{ line }}</p>{% endfor %}</section>
{{ table(summary, "Summary") }}
<p class="aside">Means over seeds, ± one standard deviation. The lesson is what the target taught, such as a backdoor's
success. KL is the distance from the outputs of the same run retrained without the target, on the forgotten rows.</p>
<p class="aside">The round log took {{ study.seeds[0].log_bytes | filesizeformat }}
{%- if study.seeds[0].log_seconds %}, and about {{ "%.2g" % study.seeds[0].log_seconds }} s of training{% endif %}.</p>
<div class="charts">
<figure><h2>Gap against the noise floor</h2>{{ charts.gaps }}
<figcaption>A mark for each seed. The tick is the gap between two retrains that differ only in batch order, and the band
is what such a retrain could show. A cross lies outside it.</figcaption></figure>
<figure><h2>Cost against quality</h2>{{ charts.costs }}
<figcaption>Lower and further left is better. Recovery rounds count.</figcaption></figure>
<figure><h2>Training</h2>{{ charts.curves }}
<figcaption>The first seed. An erasure rewrites the whole log; its last rounds are real, and repair the rest.</figcaption></figure>
</div>
<h2>Each measure</h2>
<p class="aside">"Cannot tell" means that the model from before the request passes that test too.</p>
{{ table(measures, "Each measure") }}
<h2>Who is affected</h2>
<p class="aside">The gap to the retrain's {{ main_metric }}, in points.</p>
{% if by_class[1:] %}<h3>By class, on test rows</h3>{{ table(by_class, "By class") }}{% endif %}
<h3>By retained client, on its own rows</h3>{{ table(by_client, "By client") }}
<h2>Receipts</h2>
{{ table(receipts, "Receipts") }}
<details><summary>As signed</summary><pre>{{ signed }}</pre></details>
</html>
"""
