"""Checking that a model can be trained privately."""

from torch import nn

from fedunlearn.core.layout import Layout
from fedunlearn.errors import Refused
from fedunlearn.methods.privacy import importing_opacus


def check_private(name: str, model: nn.Module, layout: Layout) -> None:
    """Refuse a model that Opacus's validators reject, or that would send anything but its noised parameters."""
    with importing_opacus():
        from opacus.validators import ModuleValidator
    cannot = f'the model "{name}" cannot be trained privately'
    if errors := ModuleValidator.validate(model.train()):
        raise Refused(f"{cannot}. Opacus says: {errors[0]}")
    state = model.state_dict(keep_vars=True)
    if kept := [spec.names[0] for spec in layout.spans if not state[spec.names[0]].requires_grad]:
        raise Refused(f"{cannot}: it keeps statistics of the rows in {kept[0]}, which no noise covers.")
