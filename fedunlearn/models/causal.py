"""A Hugging Face causal language model. What does not train is never sent or logged."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedunlearn.core import tokens
from fedunlearn.core.schema import Schema
from fedunlearn.data import prompts
from fedunlearn.errors import Refused
from fedunlearn.models import tuning
from fedunlearn.settings.model import Model
from fedunlearn.standalone import hub

GENERATED_AT_ONCE = 16


class CausalModel(nn.Module):
    """Maps rows of marked tokens to logits for those that are predicted. `body` is Hugging Face's own model."""

    def __init__(self, body: Any, end: int) -> None:
        super().__init__()
        self.body, self.end = body.eval(), end

    def train(self, mode: bool = True) -> CausalModel:
        """Set the mode, except in the body, which drops nothing out."""
        super().train(mode)
        self.body.eval()
        return self

    def forward(self, rows: Tensor) -> Tensor:
        ids = tokens.ids(rows)[:, :-1]
        wanted = tokens.predicted(rows)[:, : ids.shape[1]]
        # The last layer is as wide as the vocabulary, so it is spared the prompts and the padding.
        with self.body.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0][wanted][None]):
            logits: Tensor = self.body(input_ids=ids, use_cache=False).logits[0]
        return logits

    @torch.no_grad()
    def complete(self, given: Sequence[list[int]], most: Sequence[int]) -> list[list[int]]:
        """Continue each prompt greedily, until the text ends or has its `most` tokens more."""
        done: dict[int, list[int]] = {}
        for length in set(map(len, given)):  # prompts of one length need no padding
            alike = [number for number, prompt in enumerate(given) if len(prompt) == length]
            for start in range(0, len(alike), GENERATED_AT_ONCE):
                batch = alike[start : start + GENERATED_AT_ONCE]
                found = self._greedy([given[n] for n in batch], max(most[n] for n in batch))
                done |= {
                    n: own[: min(most[n], [*own, self.end].index(self.end))]
                    for n, own in zip(batch, found, strict=True)
                }
        return [done[number] for number in range(len(given))]

    def _greedy(self, given: list[list[int]], most: int) -> list[list[int]]:
        ids = torch.tensor(given, device=self.body.device)
        out = self.body.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=most)
        return list(out[:, ids.shape[1] :].tolist())


def causal(settings: Model, schema: Schema) -> Callable[[], nn.Module]:
    """Load the model, and return a function that chooses the parts that train."""
    name, end = settings.pretrained, prompts.tokenizer(schema).eos_token_id
    if not 2 <= schema.shape[0] <= (longest := prompts.positions(name)):
        raise Refused(f'"{name}" reads from 2 to {longest} tokens, not {schema.shape[0]}. Change data.shape.')
    with hub.loading(name) as transformers:
        body, found = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        # In place of the checkpoint's own, which may sample or penalise repeats.
        body.generation_config = transformers.GenerationConfig(eos_token_id=end, pad_token_id=end)
    if found["missing_keys"] or _looks_ahead(body):
        raise Refused(f'"{name}" is not a causal language model. Try "hf:distilbert/distilgpt2".')

    def make() -> nn.Module:
        tuning.choose(body, settings, every_layer=True)
        return CausalModel(body, end)

    return make


@torch.no_grad()
def _looks_ahead(body: Any) -> bool:
    """Say whether a token's logits depend on the next token, as an encoder's do. It would learn to copy that one."""
    first, second = body(input_ids=torch.tensor([[1, 2], [1, 3]]), use_cache=False).logits[:, 0]
    return not torch.allclose(first, second, rtol=1e-4, atol=1e-5)
