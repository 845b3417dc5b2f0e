import time
from datetime import UTC, datetime

import pytest

from pqd_lab.testing.recording_writers import encode_comtrade, save_record
from support.monitoring import run_monitoring
from support.recordings import make_three_phases


def test_recording_is_replayed_in_real_time_and_then_ends(tmp_path):
    path = save_record(tmp_path / "r.cfg", *encode_comtrade(make_three_phases(0.8, sag=(0.3, 1, 0.5))))
    start_s = time.monotonic()

    with run_monitoring(path, tmp_path) as site:
        site.loop.result(20)

    (sag,) = site.get_final_events()
    assert time.monotonic() - start_s >= 0.8
    assert (sag.kind, sag.open, sag.magnitude_pu) == ("sag", True, pytest.approx(0.5, abs=0.01))
    assert abs((sag.time - datetime.now(UTC)).total_seconds()) < 30


def test_demo_is_a_three_phase_supply_with_an_event_within_5_s(tmp_path):
    with run_monitoring("demo", tmp_path) as site:
        site.wait_until(site.status.get_snapshots)
        assert site.status.get_snapshots()[0].rms_pu == pytest.approx([1, 1, 1], abs=0.05)
        site.wait_until(lambda: site.announced)

    assert site.announced[0].start_s < 5
