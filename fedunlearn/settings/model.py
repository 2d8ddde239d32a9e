"""The `[model]` settings."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from fedunlearn.core.section import Section

HUB = "hf:"


class Model(Section):
    name: str = "mlp"
    tune: Literal["head", "adapters", "layers", "all"] = "head"
    rank: int = Field(8, ge=1, le=1024)
    layers: int = Field(1, ge=1)

    @property
    def pretrained(self) -> str:
        """The Hugging Face model or folder that `name` stands for, if it does.

        >>> Model(name="hf:gpt2").pretrained, Model(name="org/model").pretrained, Model(name="my:net").pretrained
        ('gpt2', 'org/model', '')
        """
        bare = "/" in self.name and ":" not in self.name
        return self.name.removeprefix(HUB) if bare or self.name.startswith(HUB) else ""

    @property
    def built_in(self) -> bool:
        return ":" not in self.name and not self.pretrained

    @property
    def reads_text(self) -> bool:
        """Whether, given a table, it wants the text in it."""
        return self.name in ("text", "transformer") or bool(self.pretrained)


def located(name: str, home: Path) -> str:
    """Give a model's name, with a folder of pretrained weights resolved from the experiment's folder."""
    folder = Model(name=name).pretrained
    return f"{HUB}{(home / folder).resolve()}" if folder and (home / folder).is_dir() else name
