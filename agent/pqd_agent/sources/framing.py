"""Splits a byte stream into frames of one value for each phase, and realigns it after lost bytes.

The stream has no markers, so the waveform is the only evidence. At each large discontinuity, the next half
cycle is decoded at every byte shift and compared with the cycle before. A real disturbance matches at none.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, cos, sqrt, tau

import numpy as np

from pqd_shared.arrays import Floats

_MIN_HZ, _MID_HZ, _MAX_HZ = 42.0, 55.0, 70.0
_MAX_POINTS_PER_CYCLE = 128  # Faster signals are decimated for the comparison.
_MIN_WINDOW_FRAMES = 4  # Beyond the `2 * lag` frames that the residual needs.
# Relative to the signal's amplitude. Rotated phases step by 1.5 or more, and mismatch by 1.7.
_DISCONTINUITY = 0.5
_MAX_MATCH_ERROR = 0.2
_MIN_MISMATCH_ERROR = 0.6
_MIN_LIVE_PU = 0.02
_MIN_GARBAGE_PU = 0.3  # The RMS residual of misaligned values.
_MAX_PU = 100.0  # Misaligned floats can be anything, and are clipped to this.
_BACKOFF_WINDOWS = 20  # After a check on a signal that was already not periodic, such as noise.


@dataclass(frozen=True)
class Frames:
    values: Floats  # [frames, phases], unscaled
    skipped_count: int = 0  # The frames that a realignment discarded before these.


class FrameDecoder:
    """`nominal_rms` is the nominal voltage in the units of the samples."""

    def __init__(self, sample_type: np.dtype, phase_count: int, rate_hz: float, nominal_rms: float) -> None:
        self.frame_bytes = phase_count * sample_type.itemsize
        self._sample_type, self._phase_count = sample_type, phase_count
        self._nominal_peak = nominal_rms * sqrt(2)
        cycle_frames = rate_hz / _MID_HZ
        self._lag = max(1, round(cycle_frames / 16))
        self._sine_gain = 2 * cos(tau * self._lag / cycle_frames)
        self._stride = ceil(cycle_frames / _MAX_POINTS_PER_CYCLE)
        self._min_window_frames = 2 * self._lag + _MIN_WINDOW_FRAMES
        self._window_frames = max(self._min_window_frames, round(cycle_frames / 2))
        self._periods = np.arange(int(rate_hz / _MAX_HZ), ceil(rate_hz / _MIN_HZ) + 1, self._stride)
        self._history_frames = int(self._periods[-1]) + 2 * self._window_frames
        self._history: Floats = np.empty((0, phase_count))  # The last frames released, per unit.
        self._pending = b""
        self._unchecked_count = 0  # The next frames that need no check.
        self._skipped_count = 0

    def decode_bytes(self, content: bytes, *, is_final: bool = False) -> Iterator[Frames]:
        """Yield the frames of `content`. Unless `is_final`, up to half a cycle may wait for the next call."""
        self._pending += content
        while frame_count := len(self._pending) // self.frame_bytes:
            values = self._read_frames(0, min(frame_count, 8 * self._history_frames))
            index = self._find_discontinuity(values)
            if index is None or index > self._lag + 1:
                yield self._release_frames(values if index is None else values[: index - self._lag - 1])
                continue
            # The byte was lost in or before frame `index`, so the comparison starts after it.
            window_frames = min(self._window_frames, frame_count - index - 2)
            if window_frames < self._window_frames and not is_final:
                return
            can_compare = window_frames >= self._min_window_frames
            shift = self._find_shift(index + 1, window_frames) if can_compare else 0
            if shift:
                self._pending = self._pending[(index + 1) * self.frame_bytes + shift :]
                self._skipped_count += index + 2
                self._history, self._unchecked_count = self._history[:0], 2 * self._lag
            else:
                self._unchecked_count = max(self._unchecked_count, index + 1)
                yield self._release_frames(values[: index + 1])

    def mark_gap(self, *, is_new_stream: bool) -> None:
        """Reset the history at a gap. With `is_new_stream`, also discard a partial frame."""
        self._history = self._history[:0]
        if is_new_stream:
            self._pending = b""

    def _read_frames(self, offset_bytes: int, frame_count: int) -> Floats:
        value_count = frame_count * self._phase_count
        stored = np.frombuffer(self._pending, self._sample_type, value_count, offset_bytes)
        with np.errstate(invalid="ignore"):
            return stored.astype(np.float64).reshape(frame_count, self._phase_count)

    def _to_per_unit(self, values: Floats) -> Floats:
        per_unit: Floats = np.fmax(np.fmin(values / self._nominal_peak, _MAX_PU), -_MAX_PU)  # NaN too.
        return per_unit

    def _release_frames(self, values: Floats) -> Frames:
        recent = self._to_per_unit(values[-self._history_frames :])
        self._history = np.concatenate([self._history, recent])[-self._history_frames :]
        self._pending = self._pending[len(values) * self.frame_bytes :]
        self._unchecked_count = max(0, self._unchecked_count - len(values))
        skipped_count, self._skipped_count = self._skipped_count, 0
        return Frames(values, skipped_count)

    def _compute_residual(self, signal: Floats) -> Floats:
        """Return what a sine at mains frequency does not explain, from index `2 * lag` of `signal` on."""
        lag = self._lag
        return signal[2 * lag :] - self._sine_gain * signal[lag:-lag] + signal[: -2 * lag]

    def _find_discontinuity(self, values: Floats) -> int | None:
        context = self._history[-2 * self._lag :]
        signal = np.concatenate([context, self._to_per_unit(values)])
        if len(signal) <= 2 * self._lag:
            return None
        reference = self._history if len(self._history) == self._history_frames else signal
        high, low = reference.max(), reference.min()
        amplitude = min(max((high - low) / 2, _MIN_LIVE_PU), 1.0)
        residual = self._compute_residual(signal - (high + low) / 2)
        first_index = 2 * self._lag - len(context)
        start = max(0, self._unchecked_count - first_index)
        indices = np.flatnonzero(np.abs(residual[start:]) > _DISCONTINUITY * amplitude)
        return first_index + start + int(indices[0]) // self._phase_count if len(indices) else None

    def _find_shift(self, start: int, frame_count: int) -> int:
        """Return how many bytes after pending frame `start` the true frame boundary is; 0 if it is right."""

        def read_window(shift: int) -> Floats:
            return self._to_per_unit(self._read_frames(start * self.frame_bytes + shift, frame_count))

        unshifted = read_window(0)
        expected = self._predict_frames(start + 1, frame_count)
        if expected is not None and _compute_error(unshifted, expected) < _MIN_MISMATCH_ERROR:
            return 0
        has_history = len(self._history) == self._history_frames
        if expected is None and has_history and not self._is_smooth(self._history):
            self._unchecked_count = _BACKOFF_WINDOWS * self._window_frames
        windows = {shift: read_window(shift) for shift in range(1, self.frame_bytes)}
        shifts = list(reversed(windows))  # With no waveform to continue, assume the fewest lost bytes.
        if expected is not None:
            shifts.sort(key=lambda shift: _compute_error(windows[shift], expected))
            if _compute_error(windows[shifts[0]], expected) < _MAX_MATCH_ERROR:
                return 0 if self._is_explained_unshifted(unshifted, windows[shifts[0]]) else shifts[0]
        # Without a match, only a shift within a value shows: it turns a sine into full-scale noise.
        if _compute_rms(self._compute_residual(unshifted - unshifted.mean(axis=0))) < _MIN_GARBAGE_PU:
            return 0
        item_bytes = self._sample_type.itemsize
        return next((shift for shift in shifts if shift % item_bytes and self._is_smooth(windows[shift])), 0)

    def _is_explained_unshifted(self, unshifted: Floats, shifted: Floats) -> bool:
        """Return whether `shifted` continues the history only by coincidence."""
        # Starting one byte before the next frame multiplies integers by 256, which undoes a sag to 0.4 %.
        if _compute_error(unshifted[1:] * 256, shifted[:-1]) < _MAX_MATCH_ERROR:
            return True
        # Losing a third of a cycle of whole frames also looks like rotated phases, but keeps the phases
        # simultaneous: a rotation takes one of them from the next frame.
        return self._fit_history(unshifted) < self._fit_history(shifted) / 2

    def _predict_frames(self, start: int, frame_count: int) -> Floats | None:
        """Continue the history by its own period. Return None unless it is periodic and live."""
        history, end = self._history, self._history_frames
        if len(history) < end or history.std(axis=0).max() < _MIN_LIVE_PU:
            return None
        indices = np.arange(end - self._window_frames, end, self._stride)
        errors = np.square(history[indices - self._periods[:, None]] - history[indices]).mean(axis=(1, 2))
        if errors.min() > _MAX_MATCH_ERROR**2 * history.var(axis=0).mean():
            return None
        period = self._periods[errors.argmin()]
        expected: Floats = history[end - period + (start + np.arange(frame_count)) % period]
        return expected

    def _fit_history(self, window: Floats) -> float:
        """Return the least squared error between `window` and the history, at any fractional delay."""
        indices = np.arange(0, len(window), self._stride)
        starts = np.arange(1, len(self._history) - len(window), self._stride)[:, None]
        errors = window[indices] - self._history[starts + indices]
        best = starts[np.square(errors).sum(axis=(1, 2)).argmin()] + indices
        slope = (self._history[best + 1] - self._history[best - 1]).reshape(-1, 1)
        error = (window[indices] - self._history[best]).ravel()
        return float(np.square(error - slope @ np.linalg.lstsq(slope, error)[0]).sum())

    def _is_smooth(self, window: Floats) -> bool:
        """Return whether `window` could be a live mains waveform."""
        centered = window - window.mean(axis=0)
        rms = _compute_rms(centered)
        is_live = _MIN_LIVE_PU < rms < 2
        return is_live and _compute_rms(self._compute_residual(centered)) < _DISCONTINUITY * rms


def _compute_rms(values: Floats) -> float:
    return sqrt(np.square(values).mean())


def _compute_error(window: Floats, expected: Floats) -> float:
    """Return the RMS difference, relative to the RMS variation of `expected`."""
    return sqrt(np.square(window - expected).mean() / max(float(expected.var()), _MIN_LIVE_PU**2))
