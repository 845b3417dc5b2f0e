"""The filter and the chart of the events that sites share."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from starlette.requests import Request

from pqd_coordinator.storage.queries import EventFilter, Row
from pqd_shared.events import CurveResult, EventKind
from pqd_shared.formatting import format_count, format_duration, format_timestamp
from pqd_shared.parsing import parse_choice, parse_time
from pqd_shared.web.charts import Axis, Chart, Marker, build_time_axis

MAX_MARKERS = 500
_MAX_LANES = 10
_DEFAULT_SPAN_S = 7 * 86_400
_MAX_NAME_LENGTH = 11  # As many as fit beside the chart.


def parse_event_filter(request: Request) -> EventFilter:
    query = request.query_params
    since, until = (parse_time(query[name], name) if query.get(name) else None for name in ("since", "until"))
    kind = parse_choice(EventKind, query["kind"], "kind") if query.get("kind") else None
    itic = parse_choice(CurveResult, query["itic"], "itic") if query.get("itic") else None
    return EventFilter(since, until, query.get("site", "").strip().lower() or None, kind, itic)


def select_charted_events(events: Sequence[Row], event_filter: EventFilter) -> list[Row]:
    """Without `since`, keep the week up to the newest event, so that a wrong clock cannot skew the axis."""
    now_s = datetime.now().timestamp()
    newest_s = next((event["at"] for event in events if event["at"] <= now_s), 0)
    return [event for event in events if event_filter.since or event["at"] >= newest_s - _DEFAULT_SPAN_S]


def _truncate_name(site: str) -> str:
    """Elide the middle of a long `site`, because names usually differ at their end."""
    return site if len(site) <= _MAX_NAME_LENGTH else f"{site[:4]}…{site[5 - _MAX_NAME_LENGTH :]}"


def _format_marker_title(event: Row) -> str:
    location = ", ".join(filter(None, (event["site"], event["circuit_name"])))
    start = format_timestamp(event["time"], "milliseconds")
    return f"{location}: {event['kind']} for {format_duration(event['duration_s'])}, {start}"


def build_timeline_chart(events: Sequence[Row], event_filter: EventFilter) -> Chart:
    """Chart `events`, at least one, newest first. The sites beyond `_MAX_LANES` share the last lane."""
    counts = Counter(event["site"] for event in events)
    lane_sites = sorted(site for site, _ in counts.most_common(_MAX_LANES - (len(counts) > _MAX_LANES)))
    labels = [*map(_truncate_name, lane_sites)] + [f"{len(counts) - len(lane_sites):,} others"] * (
        len(counts) > _MAX_LANES
    )
    lanes = {site: -index for index, site in enumerate(lane_sites)}
    now = datetime.now().astimezone()
    until = min(event_filter.until or now, now)
    oldest_s = min(events[-1]["at"], until.timestamp() - 60)
    since = datetime.fromtimestamp(oldest_s - (until.timestamp() - oldest_s) / 50, until.tzinfo)
    markers = [
        Marker(
            event["at"],
            lanes.get(event["site"], -len(lane_sites)),
            "cross" if event["itic"] == CurveResult.OUTSIDE else "dot",
            _format_marker_title(event),
        )
        for event in sorted(events, key=lambda event: event["itic"] == CurveResult.OUTSIDE)
    ]
    if event_filter.since and len(events) < MAX_MARKERS:
        since = min(event_filter.since, since)
    return Chart(
        f"{format_count(len(events), 'event')} at {format_count(len(counts), 'site')}, over time",
        build_time_axis(since, until),
        Axis("Sites", 0.5 - len(labels), 0.5, [(-index, name) for index, name in enumerate(labels)]),
        markers=markers,
        legend=[("dot", "event"), ("cross", "ITIC prohibited or no-damage region")],
    )
