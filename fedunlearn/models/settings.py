"""The `[model]` settings."""

from fedunlearn.settings.section import Section


class Model(Section):
    name: str = "mlp"
