"""Rate-limits the disk writes for the progress of open events."""

from pqd_agent.monitor.events import Event

_INTERVAL_S = 1.0
# An event that lasts for months must not wear out the disk.
_LONG_EVENT_S, _LONG_EVENT_INTERVAL_S = 60.0, 10.0
_MAGNITUDE_STEP_PU = 0.02


class ProgressThrottle:
    def __init__(self) -> None:
        self._reported: dict[int, tuple[float, Event]] = {}  # The last update's time and content, by id.

    def select_updates(self, open_events: list[Event], now_s: float) -> list[Event]:
        """Return all of `open_events` if any is due or has changed in severity, else none."""
        if not any(self._is_due(event, now_s) for event in open_events):
            return []
        self._reported = {event.id: (now_s, event) for event in open_events}
        return open_events

    def _is_due(self, event: Event, now_s: float) -> bool:
        if event.id not in self._reported:
            return True
        reported_s, last = self._reported[event.id]
        interval_s = _LONG_EVENT_INTERVAL_S if event.duration_s > _LONG_EVENT_S else _INTERVAL_S
        return (
            abs(now_s - reported_s) >= interval_s
            or (event.itic, event.semi_f47, event.phases) != (last.itic, last.semi_f47, last.phases)
            or abs((event.magnitude_pu or 0) - (last.magnitude_pu or 0)) >= _MAGNITUDE_STEP_PU
        )
