"""Metrics in Prometheus's text format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response


def build_metric[Key: tuple[str, ...]](
    name: str, help_text: str, values: float | Mapping[Key, float | None] | None, labels: Sequence[str] = ()
) -> Metric:
    """Return a counter if `name` ends in `_total`, else a gauge. Series whose value is None are omitted."""
    family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_type(name, help_text, labels=labels)
    series: Iterable[tuple[Sequence[str], float | None]]
    series = values.items() if isinstance(values, Mapping) else [((), values)]
    for label_values, value in series:
        if value is not None:
            family.add_metric(label_values, value)
    return family


@dataclass(frozen=True)
class _SnapshotCollector(Collector):
    metrics: Sequence[Metric]

    def collect(self) -> Iterator[Metric]:
        yield from (*self.metrics, *PROCESS_COLLECTOR.collect())


def render_metrics(metrics: Sequence[Metric]) -> Response:
    return Response(generate_latest(_SnapshotCollector(metrics)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
