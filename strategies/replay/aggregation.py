"""Calls to a strategy's aggregation, in which one site's odd metrics cost only the round's metrics.

Flower's own strategies raise where the sites' metrics differ in form. They do so before they change their state, so
they can be asked again. Any other strategy's errors are the app's own.
"""

from collections.abc import Sequence
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from fedunlearn.core.limits import MAX_REASON_LENGTH
from fedunlearn.strategies.replay import copies
from fedunlearn.system.console import logger


def train(strategy: Any, number: int, replies: Sequence[Message]) -> tuple[ArrayRecord | None, Any]:
    try:
        arrays, metrics = strategy.aggregate_train(number, replies)
    except Exception as error:
        if not (copies.stock(strategy) and hasattr(strategy, "train_metrics_aggr_fn")):
            raise
        with copies.changed([(strategy, "train_metrics_aggr_fn", lambda *_: MetricRecord())]):
            arrays, _ = strategy.aggregate_train(number, [_weight_only(r, strategy.weighted_by_key) for r in replies])
        return arrays, _skipped(number, "training", error)
    return arrays, metrics


def evaluate(strategy: Any, number: int, replies: Sequence[Message]) -> Any:
    try:
        return strategy.aggregate_evaluate(number, replies)
    except Exception as error:
        if not type(strategy).aggregate_evaluate.__module__.startswith("flwr."):
            raise
        return _skipped(number, "evaluation", error)


def _weight_only(reply: Message, key: str) -> Message:
    if reply.has_content():
        weights = {n: v for record in reply.content.metric_records.values() for n, v in record.items() if n == key}
        reply.content = RecordDict({**reply.content.array_records, "metrics": MetricRecord(weights)})
    return reply


def _skipped(number: int, kind: str, error: Exception) -> Any:
    reason = f"{type(error).__name__}: {error}"[:MAX_REASON_LENGTH]
    logger.warning("Round %d has no %s metrics, as they could not be aggregated (%s).", number, kind, reason)
