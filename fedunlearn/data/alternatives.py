"""Other answers to a language model's prompts, right and wrong, from the file that `data.alternatives` names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel, Field, ValidationError, create_model
from torch import Tensor

from fedunlearn.core import tokens
from fedunlearn.core.rows import Rows
from fedunlearn.core.schema import Schema
from fedunlearn.data import prompts
from fedunlearn.errors import Refused, first_problem
from fedunlearn.settings.data import Data
from fedunlearn.standalone import resources


class OtherAnswers(BaseModel):
    """One line of the file, under TOFU's names. Without a paraphrase, the row's own response is the right answer."""

    paraphrased_answer: str | None = None
    perturbed_answer: list[str] = Field(min_length=1)


@dataclass(frozen=True)
class Alternatives:
    schema: Schema
    by_prompt: Mapping[tuple[int, ...], OtherAnswers]

    @classmethod
    def read(cls, data: Data, schema: Schema, audited: Iterable[Rows]) -> Alternatives:
        if not data.alternatives:
            return cls(schema, {})
        form = create_model("Line", __base__=OtherAnswers, prompt=(str, Field(alias=data.prompt)))
        try:
            text, lines = resources.read_text(Path(data.alternatives), 1024 * resources.MIB), []
        except (OSError, ValueError) as error:
            raise Refused(f"cannot read data.alternatives, {data.alternatives}: {error}") from None
        for number, line in enumerate(text.split("\n"), 1):
            try:
                lines += [form.model_validate_json(line)] if line.strip() else []
            except ValidationError as error:
                raise Refused(f"{data.alternatives}, line {number}: {first_problem(error.errors())}.") from None
        asked = prompts.given_tokens([dict(line)["prompt"] for line in lines], schema)
        found = cls(schema, dict(zip(map(tuple, asked), lines, strict=True)))
        if all(found.to(row) is None for rows in audited for row in rows.y):
            raise Refused(f"{data.alternatives} has none of the audited rows' prompts. Spell them as the data does.")
        return found

    def to(self, row: Tensor) -> Tensor | None:
        """Make rows with this one's prompt: the first with a right answer, and the rest with wrong ones."""
        given, own = tokens.parts(row)
        if not (other := self.by_prompt.get(tuple(given))):
            return None
        right = prompts.answer_tokens([other.paraphrased_answer], self.schema) if other.paraphrased_answer else [own]
        answers = [*right, *prompts.answer_tokens(other.perturbed_answer, self.schema)]
        return torch.tensor([tokens.row(given, answer, len(row)) for answer in answers])
