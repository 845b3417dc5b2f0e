"""The end of a sag or swell: hysteresis, with a timeout."""

from math import inf

from pqd_agent.monitor.event_tracker import PendingEvent
from pqd_agent.monitor.thresholds import Thresholds

_RECOVERY_TIMEOUT_S = 1.0  # Over half a period of the slowest flicker, which would reopen the event.
_ONSET_S = 0.025  # One-cycle RMS takes two readings to follow a step.


class Recovery:
    """Decides when one sag or swell has ended. A margin is the distance inside the threshold, in pu.

    Hysteresis alone would hold an event open indefinitely on a supply between the threshold and
    the end of the hysteresis band, so an event also ends when its phases are back at `initial_margins`,
    or have stayed in range for a timeout.
    """

    def __init__(self, thresholds: Thresholds, initial_margins: list[float] | None) -> None:
        self._hysteresis_pu, self._marginal_timeout_s = thresholds.hysteresis_pu, thresholds.sustained_s
        self._initial_margins = initial_margins
        self._min_margin = 0.0
        self._is_in_range = False
        self._last_in_range_s = -inf
        self.in_range_since_s = inf  # When the phases last came back in range.

    def update_end(self, event: PendingEvent, time_s: float, margins: list[float]) -> bool:
        """Set `event.end_s` from the `margins` at `time_s`, and return whether the event continues."""
        margin = min(margins)
        was_in_range, self._is_in_range = self._is_in_range, margin >= 0
        if margin < 0:
            event.end_s, self._min_margin = time_s, min(self._min_margin, margin)
            return True
        self._last_in_range_s = time_s
        if not was_in_range:
            event.end_s = self.in_range_since_s = time_s
        in_range_s, rise_pu = time_s - self.in_range_since_s, margin - self._min_margin
        if margin >= self._hysteresis_pu:
            if in_range_s <= _RECOVERY_TIMEOUT_S:
                event.end_s = time_s
            return False
        if rise_pu >= self._hysteresis_pu and self._is_at_initial_level(margins):
            return False
        # Noise on a supply at the threshold crosses it often, and is one event.
        is_marginal = rise_pu < self._hysteresis_pu / 2
        return in_range_s <= (self._marginal_timeout_s if is_marginal else _RECOVERY_TIMEOUT_S)

    def is_new_event(self, event: PendingEvent, time_s: float, margins: list[float]) -> bool:
        """Whether `margins` drop suddenly from a supply that has been at the threshold."""
        marginal_pu = self._hysteresis_pu / 2
        is_deeper = min(margins) < -marginal_pu < self._min_margin
        is_sudden = time_s - self._last_in_range_s < _ONSET_S
        return is_deeper and is_sudden and time_s - event.start_s > _RECOVERY_TIMEOUT_S

    def _is_at_initial_level(self, margins: list[float]) -> bool:
        return self._initial_margins is not None and all(
            margin >= min(self._hysteresis_pu, initial - self._hysteresis_pu / 4)
            for margin, initial in zip(margins, self._initial_margins, strict=True)
        )
