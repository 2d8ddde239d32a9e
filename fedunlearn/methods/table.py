"""The one table of methods. Nothing else names a method or its options, but for the method's own files.

A method's parts lie in several layers. So they are given as "module:name" under `fedunlearn`, and each layer imports
its own part when it needs it.
"""

import pkgutil
from typing import Any, Literal

from fedunlearn.core.section import Section
from fedunlearn.methods.fedup.settings import FedUPSettings
from fedunlearn.methods.lmcleaner.settings import LMCleanerOptions, LMCleanerSettings
from fedunlearn.methods.purge.settings import PurgeSettings

UNLEARNERS = (
    "strategies.unlearners.lmcleaner.method:LMCleanerUnlearner",
    "strategies.unlearners.fedup.method:FedUPUnlearner",
    "strategies.unlearners.retrain:Retrain",
    "strategies.unlearners.purge.method:PurgeUnlearner",
    "strategies.unlearners.purge.retrain:RetrainEnsemble",
    "strategies.unlearners.rivals.nothing:Nothing",
    "strategies.unlearners.rivals.fine_tune:FineTune",
    "strategies.unlearners.rivals.federaser:FedEraser",
    "strategies.unlearners.rivals.negation:NoT",
    "strategies.unlearners.rivals.pga:PGA",
    "strategies.unlearners.rivals.fedosd:FedOSD",
    "strategies.unlearners.rivals.fedquit:FedQUIT",
    "strategies.unlearners.rivals.sampled_retrain:SampledRetrain",
    "strategies.unlearners.rivals.ascent:GradientAscent",
    "strategies.unlearners.rivals.ascent:GradientDifference",
    "strategies.unlearners.rivals.npo:NPO",
)
"""The methods, in the order in which a request that names none tries them."""
HANDLERS = (
    "clients.private_training:HANDLERS",
    "clients.lmcleaner:HANDLERS",
    "clients.fedup:HANDLERS",
    "clients.purge.teacher:HANDLERS",
)
"""The work that methods add to a client's."""
OVERLAY = "serving.fedup:Overlay"
"""What may lie on top of an averaged model's weights."""
STRATEGIES = {"purge": ("strategies.purge.strategy:Distillation", "serving.purge:ServedEnsemble")}
"""The strategy and the served model of each method that trains in its own way. Other runs average over rounds."""
FORMAT_1_DEFAULTS = {("lmcleaner", "curvature"): ("secant", "probe")}
"""The old and the new value of each default that has changed since format 1."""
CHECK_FIGURES = ("checked", "replayed", "loss_ratio", "agreement", "estimated_kl", "guessed")
"""What a deployed run's audit shows of the methods' reports."""
METHOD_HELP = "lmcleaner, fedup, purge or retrain."


class RequestOptions(LMCleanerOptions, frozen=True):
    """The options of all methods, as a request carries them."""

    @property
    def options(self) -> dict[str, Any]:
        """Those that it names."""
        return {name: value for name in RequestOptions.model_fields if (value := getattr(self, name)) is not None}


class MethodSettings(Section):
    """The methods' own settings, and what the rest of a run must know of them."""

    strategy: Literal["fedavg", "fedavgm", "fedadam", "fedprox", "fedmedian", "fedtrimmedavg", "purge"] = "fedavg"
    lmcleaner: LMCleanerSettings = LMCleanerSettings()
    fedup: FedUPSettings = FedUPSettings()
    purge: PurgeSettings = PurgeSettings()

    @property
    def averages(self) -> bool:
        """Whether the run averages over rounds, and so has a round log and a roster that can grow."""
        return self.strategy not in STRATEGIES

    @property
    def method_code(self) -> list[str]:
        """The models and functions that methods have clients run."""
        return list(self.purge.teacher_architectures().values())

    @property
    def transfer_share(self) -> float | None:
        """The share of a source that must be set aside as the server's transfer rows, if any must."""
        return self.purge.transfer_share if self.strategy == "purge" and not self.purge.transfer else None

    @property
    def transfer_file(self) -> tuple[str, str | None]:
        """The key and the value of the setting that names the server's own transfer rows."""
        return "purge.transfer", self.purge.transfer


def part(name: str) -> Any:
    """Import one of the parts above."""
    return pkgutil.resolve_name(f"fedunlearn.{name}")
