"""A pipe's time base, loss detection and realignment, on injected clocks."""

from datetime import UTC, datetime
from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pqd_agent.monitor.event_tracker import EventTracker, PendingEvent
from pqd_agent.monitor.pipeline import Monitor
from pqd_agent.monitor.records import EventProgress, MonitorOutput, MonitorWarning
from pqd_agent.signal_options import SignalOptions
from pqd_agent.signals import CircuitInfo
from pqd_agent.sources.framing import FrameDecoder
from pqd_agent.sources.items import SampleBatch, SourceWarning
from pqd_agent.sources.loss_detection import LossDetector
from pqd_agent.sources.pipe import DELAY_WARNING, REALIGNED_WARNING, StreamDecoder
from pqd_agent.time_base import Clocks, TimeBase
from support.monitoring import classifier

RATE_HZ = 4000
START_S = datetime(2026, 5, 4, 12, 1, tzinfo=UTC).timestamp()
SCALES = {"float32": 1, "int16": 0.02, "int32": 1e-4}


def generate_volts(duration_s, sag_s=None, rate_hz=RATE_HZ, frequency_hz=49.9, phase_count=3):
    """Return a distorted, noisy supply, with a 0.1 s sag on phase A at `sag_s`."""
    times_s = np.arange(round(duration_s * rate_hz))[:, None] / rate_hz
    angles = 2 * np.pi * (frequency_hz * times_s - np.arange(phase_count) / phase_count)
    volts = 325 * (np.sin(angles) + 0.03 * np.sin(5 * angles))
    if sag_s:
        volts[round(sag_s * rate_hz) : round((sag_s + 0.1) * rate_hz), 0] *= 0.5
    return volts + np.random.default_rng(1).normal(0, 0.5, volts.shape)


class SimulatedSite:
    """`now_s` is the true time since `START_S`, and `clock_error_s` the wall clock's error."""

    def __init__(self, sample_type="float32", clock_error_s=0.0):
        self.now_s, self.clock_error_s = 0.0, clock_error_s
        self.clocks = Clocks(lambda: self.now_s, lambda: START_S + self.now_s + self.clock_error_s)
        options = SignalOptions(
            rate=RATE_HZ,
            nominal=230,
            phases=3,
            frequency=50,
            sample_type=sample_type,
            scale=SCALES[sample_type],
        )
        self.decoder = StreamDecoder("adc", options, self.clocks)
        self.output, self.monitor = MonitorOutput(), None

    def send_bytes(self, content, arrival_s):
        if self.monitor and arrival_s - self.now_s > 1.5:
            self.process_items(self.decoder.flush_items())
            self.output.extend(self.monitor.report_stall(1.5))
        self.now_s = max(self.now_s, arrival_s)
        self.process_items(self.decoder.decode_bytes(content))

    def send_volts(self, volts, get_arrival_s=lambda end_s: end_s, block_s=0.05):
        """Send `volts` in blocks. A block is lost if `get_arrival_s` returns None for its end."""
        block_size = round(block_s * RATE_HZ)
        for index in range(0, len(volts), block_size):
            if (arrival_s := get_arrival_s((index + block_size) / RATE_HZ)) is not None:
                self.send_bytes(volts[index : index + block_size].astype("<f4").tobytes(), arrival_s)

    def process_items(self, items):
        for item in items:
            match item:
                case CircuitInfo():
                    self.monitor = Monitor(item, classifier, captures=False)
                case SampleBatch():
                    self.output.extend(self.monitor.feed_block(item.block))
                case SourceWarning():
                    self.output.extend(MonitorOutput([MonitorWarning(item.text)]))

    def finish_events(self):
        """Return the kind, true start time and duration of each final event that was not withdrawn."""
        self.process_items(self.decoder.flush_items())
        self.output.extend(self.monitor.finish())
        events = [event for event in self.output.events if event.is_final and not event.withdrawn]
        return [(event.kind, event.time.timestamp() - START_S, event.duration_s) for event in events]


def make_expected_event(kind, start_s, duration_s):
    return kind, pytest.approx(start_s, abs=0.03), pytest.approx(duration_s, abs=0.03)


@pytest.mark.parametrize("backlog_speed", [1000, 4])
def test_transport_pauses_leave_no_gap_and_no_delay(backlog_speed):
    def get_arrival_s(end_s):
        pause_s = end_s // 5 * 5 + 0.5
        return max(end_s, pause_s + 3 + (end_s - pause_s) / backlog_speed) if pause_s < end_s < 20 else end_s

    site = SimulatedSite()
    site.send_volts(generate_volts(22, sag_s=21), get_arrival_s)

    assert site.finish_events() == [make_expected_event("sag", 21, 0.1)]
    assert sum(event.withdrawn for event in site.output.events) == 4


@pytest.mark.parametrize(("block_s", "period_s"), [(0.05, 3), (0.05, 1.25), (1, 4)])
def test_losses_are_gaps_and_later_times_are_true(block_s, period_s):
    starts_s = [2 + index * period_s for index in range(4)]
    site = SimulatedSite()

    site.send_volts(
        generate_volts(20, sag_s=18),
        lambda end_s: None if any(0.01 < end_s - start_s < 1.01 for start_s in starts_s) else end_s,
        block_s,
    )

    gaps = [make_expected_event("gap", start_s, 1) for start_s in starts_s]
    assert site.finish_events() == [*gaps, make_expected_event("sag", 18, 0.1)]


@pytest.mark.parametrize("speed", [1.2, 3, 500])
def test_input_faster_than_real_time_keeps_signal_time(speed):
    site = SimulatedSite()

    site.send_volts(generate_volts(12, sag_s=11), lambda end_s: 0.05 + (end_s - 0.05) / speed)

    assert site.finish_events() == [make_expected_event("sag", 11, 0.1)]


@pytest.mark.parametrize("sag_s", [1, 3.5])
@pytest.mark.parametrize("backlog_speed", [1000, 4])
def test_startup_backlog_does_not_delay_event_times(backlog_speed, sag_s):
    site = SimulatedSite()

    site.send_volts(generate_volts(6, sag_s), lambda end_s: max(end_s, 3 + end_s / backlog_speed))

    assert site.finish_events() == [make_expected_event("sag", sag_s, 0.1)]
    assert site.output.warnings == []


def test_startup_backlog_is_released_when_the_writer_is_idle():
    site = SimulatedSite()
    site.send_volts(generate_volts(3, sag_s=1), lambda _: 3)

    site.process_items(site.decoder.flush_backlog(is_live=True))

    assert site.output.events[-1].time.timestamp() - START_S == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("sag_s", [6, 19])
def test_backlog_that_drains_3_percent_faster_than_real_time_is_not_a_loss(sag_s):
    site, rng = SimulatedSite(), np.random.default_rng(sag_s)

    site.send_volts(
        generate_volts(20, sag_s),
        lambda end_s: (end_s if end_s < 3 else 6 + (end_s - 3) / 1.03) + rng.exponential(0.01),
    )

    assert site.finish_events() == [make_expected_event("sag", sag_s, 0.1)]


def test_slow_writer_gives_no_gap():
    site = SimulatedSite()

    site.send_volts(generate_volts(5), lambda end_s: end_s * 1.5)

    assert site.finish_events() == []


def test_transport_that_falls_behind_gives_true_times_and_one_warning():
    site = SimulatedSite()

    site.send_volts(generate_volts(10, sag_s=9), lambda end_s: max(end_s, 3 + (end_s - 3) * 1.3))

    ((kind, start_s, _),) = site.finish_events()
    assert (kind, start_s) == ("sag", pytest.approx(9, abs=0.1))
    assert site.output.warnings == [DELAY_WARNING]


def test_adc_that_is_half_a_percent_slow_keeps_true_times_without_a_warning():
    site = SimulatedSite()

    site.send_volts(generate_volts(30, sag_s=29), lambda end_s: end_s * 1.005, block_s=0.25)

    ((_, start_s, _),) = site.finish_events()
    assert (start_s, site.output.warnings) == (pytest.approx(29 * 1.005, abs=0.05), [])


@pytest.mark.parametrize("clock_error_s", [-START_S, -3 * 86400, 3600])
def test_times_follow_a_clock_step_and_an_open_event_keeps_its_time(clock_error_s):
    volts = generate_volts(4, sag_s=3)
    volts[RATE_HZ : 2 * RATE_HZ] *= 0.8
    site = SimulatedSite(clock_error_s=clock_error_s)

    def get_arrival_s(end_s):
        site.clock_error_s = clock_error_s if end_s < 1.5 else 0
        return end_s

    site.send_volts(volts, get_arrival_s)

    assert site.finish_events() == [
        make_expected_event("sag", 1 + clock_error_s, 1),
        make_expected_event("sag", 3, 0.1),
    ]
    ends = {span.start: span.end for span in site.output.coverage}
    assert sum((end - start).total_seconds() for start, end in ends.items()) == pytest.approx(4, abs=0.01)
    assert [trend.time.timestamp() % 600 for trend in site.output.trends] == [0, 0]
    assert site.output.trends[-1].time.timestamp() == START_S - 60


def measure_time_error_s(adc_error_ppm, block_s):
    """Return the worst error of hourly events over 30 days. The clock starts 3 days slow, until day 10."""
    site, rng, errors_s = SimulatedSite(clock_error_s=-3 * 86400), np.random.default_rng(2), []
    time_base = TimeBase(UTC, site.clocks)
    detector = LossDetector(time_base, 1 / block_s, 1.5)  # One byte stands for each block.
    tracker = EventTracker(
        CircuitInfo(("A",), 50, 230, time_base.get_origin(), time_base=time_base), 50, count(1)
    )
    for index, delay_s in enumerate(rng.exponential(0.01, round(30 * 86400 / block_s)).tolist(), 1):
        true_s = index * block_s / (1 + adc_error_ppm / 1e6)
        site.now_s = true_s + delay_s
        site.clock_error_s *= true_s < 10 * 86400
        assert not any(chunk.lost_s for chunk in detector.add_chunk(b"x", site.now_s))
        if index % round(3600 / block_s) == 0:
            tracker.open_event(PendingEvent("gap", index * block_s, index * block_s))
            errors_s.append(
                tracker.pop_updates()[-1].time.timestamp() - (START_S + true_s + site.clock_error_s)
            )
    assert len(errors_s) == 720
    return max(map(abs, errors_s))


@pytest.mark.parametrize("adc_error_ppm", [100, -100])
def test_events_stay_within_100_ms_for_30_days(adc_error_ppm):
    assert measure_time_error_s(adc_error_ppm, block_s=40) < 0.1


@pytest.mark.parametrize("sample_type", SCALES)
@pytest.mark.parametrize("is_whole_value", [True, False])
@pytest.mark.parametrize("value_index", [3600, 3631, 3662])
def test_lost_value_or_byte_gives_a_gap_and_a_warning_and_the_right_phase(
    sample_type, is_whole_value, value_index
):
    stored = (generate_volts(1, sag_s=0.6) / SCALES[sample_type]).astype(sample_type)
    content, site = bytearray(stored.tobytes()), SimulatedSite(sample_type)
    offset = value_index * stored.itemsize
    del content[offset : offset + (stored.itemsize if is_whole_value else 1)]

    for index in range(0, len(content), 1001):
        site.send_bytes(bytes(content[index : index + 1001]), (index + 1001) / len(content))

    assert site.finish_events() == [make_expected_event("gap", 0.3, 0), make_expected_event("sag", 0.6, 0.1)]
    assert (site.output.events[-1].phases, site.output.warnings) == (("A",), [REALIGNED_WARNING])


def decode_content(content, sample_type, phase_count, rate_hz, chunk_bytes):
    decoder = FrameDecoder(np.dtype(sample_type), phase_count, rate_hz, 230 / SCALES[sample_type])
    chunks = [content[index : index + chunk_bytes] for index in range(0, len(content), chunk_bytes)]
    frames = [part for chunk in chunks for part in decoder.decode_bytes(chunk)]
    frames += decoder.decode_bytes(b"", is_final=True)
    return np.concatenate([part.values for part in frames]), sum(part.skipped_count for part in frames)


FORMATS = {
    "sample_type": st.sampled_from(list(SCALES)),
    "phase_count": st.integers(1, 3),
    "rate_hz": st.sampled_from([1600, 4000, 6400, 25600]),
    "frequency_hz": st.sampled_from([49.5, 50, 60.2]),
    "chunk_bytes": st.integers(200, 20_000),
    "position": st.floats(0.4, 0.6),
}


@settings(max_examples=100, derandomize=True, deadline=None)
@given(lost_bytes=st.integers(1, 11), **FORMATS)
def test_frames_after_lost_bytes_are_the_frames_sent(
    lost_bytes, sample_type, phase_count, rate_hz, frequency_hz, chunk_bytes, position
):
    stored = (generate_volts(0.2, None, rate_hz, frequency_hz, phase_count) / SCALES[sample_type]).astype(
        sample_type
    )
    content = stored.tobytes()
    offset = round(position * len(content))

    values, _ = decode_content(
        content[:offset] + content[offset + lost_bytes :], sample_type, phase_count, rate_hz, chunk_bytes
    )

    tail_count = len(stored) // 3
    assert np.array_equal(values[-tail_count:], stored[-tail_count:])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    gains=st.lists(st.sampled_from([0, 1 / 256, 0.02, 0.3, 0.7, 1, 1.7]), min_size=3, max_size=3),
    lost_cycles=st.sampled_from([0, 0.1, 1 / 3, 0.5, 2 / 3]),
    **FORMATS,
)
def test_faults_and_lost_whole_frames_are_not_realigned(
    gains, lost_cycles, sample_type, phase_count, rate_hz, frequency_hz, chunk_bytes, position
):
    volts = generate_volts(0.2, None, rate_hz, frequency_hz, phase_count)
    index = round(position * len(volts))
    after = volts[index + round(lost_cycles * rate_hz / frequency_hz) :] * gains[:phase_count]
    stored = (np.concatenate([volts[:index], after]) / SCALES[sample_type]).astype(sample_type)

    values, skipped_count = decode_content(stored.tobytes(), sample_type, phase_count, rate_hz, chunk_bytes)

    assert skipped_count == 0
    assert np.array_equal(values, stored)


@pytest.mark.parametrize("gain", [1 / 256, 0.02])
def test_deep_sag_in_integers_is_not_classified_as_a_byte_shift(gain):
    volts = generate_volts(0.2, phase_count=1)
    volts[400:] *= gain
    stored = (volts / SCALES["int32"]).astype("int32")

    assert np.array_equal(decode_content(stored.tobytes(), "int32", 1, RATE_HZ, 1000)[0], stored)


def test_open_event_progress_is_current_and_its_writes_are_bounded():
    volts = generate_volts(92)
    volts[RATE_HZ:] *= 0.85
    volts[round(3.5 * RATE_HZ) :] *= 0.5 / 0.85
    site = SimulatedSite()

    site.send_volts(volts, block_s=0.1)

    events = [progress.event for progress in site.output.select_records(EventProgress)]
    durations_s = [event.duration_s for event in events]
    assert np.diff([duration_s for duration_s in durations_s if duration_s < 60]).max() < 1.3
    assert next(e.duration_s for e in events if e.magnitude_pu < 0.51) < 2.75
    assert sum(duration_s > 61 for duration_s in durations_s) <= 7
