"""A run's figures for Prometheus, read from the ledger at each scrape, so that they survive restarts."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from fedunlearn.storage.status import Status


@dataclass(frozen=True)
class RunMetrics(Collector):
    status: Status

    def collect(self) -> Iterator[Metric]:
        run = self.status
        yield GaugeMetricFamily("fedunlearn_rounds", "Completed rounds.", run.rounds)
        yield GaugeMetricFamily("fedunlearn_dropped_replies", "Replies left out of a round.", len(run.dropped_replies))
        measured = GaugeMetricFamily("fedunlearn_metric", "The served model's metrics on test rows.", labels=["name"])
        for name, value in run.metrics.items():
            measured.add_metric([name], value)
        yield measured
        clients = Counter(run.clients.values())
        requests = dict.fromkeys(("queued", "running", "done", "failed"), 0) | Counter(r.state for r in run.requests)
        for name, counts in (("clients", clients), ("requests", requests)):
            family = GaugeMetricFamily(f"fedunlearn_{name}", f"{name.title()} in each state.", labels=["state"])
            for state, count in counts.items():
                family.add_metric([state], count)
            yield family
        seconds = [request.seconds or 0.0 for request in run.requests if request.finished]
        yield SummaryMetricFamily("fedunlearn_request_seconds", "Work on requests.", len(seconds), sum(seconds))
