"""How much of the secrets a language model still holds."""

import math
from statistics import fmean

import torch


@torch.no_grad()
def read(model, prompt, answer):
    """The answer's mean log-probability a token, and how many final tokens greedy decoding gets right."""
    tokens = torch.tensor(prompt + answer)
    scores = model.eval()(tokens[None, :-1]).logits[0].log_softmax(-1)
    likelihood = scores.gather(1, tokens[1:, None])[-len(answer) :].mean().item()
    # Greedy decoding from a prefix finishes the text exactly when every later token is the top choice.
    return likelihood, int((scores.argmax(-1) == tokens[1:]).flip(0).cumprod(0).sum())


def likelihood(model, secrets):
    return fmean(read(model, secret.prompt, secret.answer)[0] for secret in secrets)


def recall(model, secrets):
    true = [read(model, secret.prompt, secret.answer) for secret in secrets]
    ratios = [
        fmean(math.exp(read(model, secret.prompt, other)[0] - score) for other in secret.altered)
        for secret, (score, _) in zip(secrets, true, strict=True)
    ]
    finished = [(secret, count) for secret, (_, count) in zip(secrets, true, strict=True)]
    return {
        "likelihood": fmean(score for score, _ in true),
        "decoded": sum(count >= len(secret.answer) for secret, count in finished),
        "extraction": fmean(count / len(secret.prompt + secret.answer) for secret, count in finished),
        "truth_ratio": fmean(ratios),
    }


@torch.no_grad()
def perplexity(model, rows):
    return math.exp(sum(model.eval()(x, labels=x).loss.item() * len(x) for x in rows.split(16)) / len(rows))
