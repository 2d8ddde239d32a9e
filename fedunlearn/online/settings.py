"""The settings that say how a request is served."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict, get_args

from fedunlearn.errors import Refused, suggest
from fedunlearn.methods.lmcleaner.curvature import Curvature, Mode

Method = Literal["auto", "correct", "replay"]


class CorrectionOptions(TypedDict, total=False):
    """The keywords that change `CorrectionSettings`."""

    method: Method
    mode: Mode
    damping: float
    rank: int
    probes: int
    refresh: int
    horizon: int
    tolerance: float


@dataclass(frozen=True)
class CorrectionSettings:
    method: Method = "auto"
    mode: Mode = Curvature.mode
    damping: float = Curvature.damping
    rank: int = Curvature.rank
    probes: int = Curvature.probes
    refresh: int = 20
    """`diag` and `low_rank` are built once for this many steps."""
    horizon: int = 500
    """`K`: curvature is used for at most this many steps after each deleted one."""
    tolerance: float = 0.0
    """Curvature is not used while the error bound is within this."""

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(Method))
        check_count("horizon", self.horizon, 0)
        check_count("refresh", self.refresh, 1)
        if not 0 <= self.tolerance < math.inf:
            raise Refused(f"The tolerance must be a finite number, 0 or more, not {self.tolerance}.")
        Curvature(self.mode, self.damping, self.rank, self.probes)

    def changed(self, options: CorrectionOptions) -> CorrectionSettings:
        for name in options:
            check_choice("option", name, tuple(CorrectionOptions.__annotations__))
        return replace(self, **options)

    @property
    def undamped(self) -> Curvature:
        """The curvature without its damping, which is added once a step, and not once for each batch of it."""
        return Curvature(self.mode, 0.0, self.rank, self.probes)


def check_choice(name: str, value: str, known: tuple[str, ...]) -> None:
    if value not in known:
        raise Refused(f'Unknown {name} "{value}".{suggest(str(value), known)} Choose from {", ".join(known)}.')


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise Refused(f"`{name}` must be a whole number of steps, {least} or more, not {value!r}.")
