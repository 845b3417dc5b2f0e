"""The headline that says whether the voltage left the ITIC curve."""

from collections import Counter
from collections.abc import Sequence

from pqd_agent.monitor.events import Event
from pqd_agent.reports.period import Period
from pqd_agent.storage.event_statistics import EventCounts
from pqd_shared.events import CurveResult, EventKind, get_itic_region
from pqd_shared.formatting import format_count

_MIN_AVAILABILITY = 0.99  # With less data, "No" holds only for the recorded time.


def summarize_itic_compliance(
    event_counts: Sequence[EventCounts], most_severe: Sequence[Event], period: Period | None
) -> tuple[str, str]:
    """Return a badge tone and a headline. `period` is None for a recording."""
    kinds = {counts.kind for counts in event_counts}
    regions = Counter[str]()
    for counts in event_counts:
        regions += Counter({get_itic_region(counts.kind): counts.outside_itic})  # `+=` drops zero counts.
    if regions:
        names = sorted(regions, reverse=True)  # The prohibited region first.
        parts = (f"{f'{regions[name]:,} ' * (len(names) > 1)}in the {name}" for name in names)
        total = format_count(regions.total(), "event")
        return "bad", f"Yes: {total} outside the ITIC curve, {' and '.join(parts)}"
    if most_severe and most_severe[0].itic == CurveResult.UNDECIDED:
        return "warn", "Undecided: the end of an event has not been recorded"
    if EventKind.STORM in kinds:  # Its merged events have no ITIC result.
        return "warn", "Undecided: the events in a storm were not assessed"
    if period is None:
        if EventKind.GAP in kinds:
            return "warn", "Not between the recording’s gaps"
    elif period.is_triggered_only:
        return "warn", "Not in the relay’s records"
    elif not (period.covered_s or kinds - {EventKind.GAP}):
        return "plain", "Not known: nothing was recorded"
    elif period.covered_s < _MIN_AVAILABILITY * period.duration_s:
        return "warn", "Not while the site was recording"
    return "good", "No: nothing outside the ITIC curve"
