"""Asking a simulated client to run a rival method's code on the rows that a request names."""

from fedunlearn.core.messages import RunFunction
from fedunlearn.core.omitted import RowNames


class RunOnTarget(RunFunction):
    message_type = "train.target"
    names: RowNames
