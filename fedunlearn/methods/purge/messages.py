"""What the server and a teacher say to each other. A teacher's weights are in none of it."""

from torch import Tensor

from fedunlearn.core.messages import ClientTask, Evaluated, Work


class Taught(Work):
    labels: Tensor
    """Rows × classes; no rows where the client has nothing left to learn from."""
    counts: Tensor
    """Its rows of each class. With the corrections off, 1 for every class."""


class Score(ClientTask[Evaluated]):
    """Score the ensemble on the rows that the client holds out."""

    message_type, reply = "evaluate.ensemble", Evaluated
    ensemble: Tensor
    """The bytes of a safetensors file."""


class Teach(ClientTask[Taught]):
    """Bring the teacher up to date with what it must omit, and label these transfer rows."""

    message_type, reply = "train.teach", Taught
    x: Tensor
    again: bool = False
    """Whether it has taught before. Rows added since then take no part."""
    afresh: bool = False
    """Whether to train from the start, whatever checkpoints it has."""
    named_rows: tuple[str, ...] = ()
    """Those of the request at hand, which is void unless the client knows them all."""
