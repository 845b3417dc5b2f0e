import numpy as np
import pytest

from pqd_agent.formats.recording import open_recording
from pqd_agent.signal_options import SignalOptions
from pqd_lab.testing.recording_writers import encode_comtrade, save_record
from support.recordings import make_three_phases

VOLTS = make_three_phases(0.05)


def read_circuits(path, header="Quay,relay 7", gain="0.02", names=("VA", "VB", "VC")):
    config, data = encode_comtrade(np.tile(VOLTS, len(names) // 3), names=names)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_record(path, config.replace("Quay,relay 7", header).replace("0.02", gain), data)
    return open_recording(path, SignalOptions()).circuits


@pytest.mark.parametrize(
    ("first", "second", "is_same_relay"),
    [
        (("a/1.cfg", "Quay,relay 7"), ("b/2.cfg", "QUAY , relay 7", "0.03"), True),
        (("a/1.cfg", "Quay,relay 7"), ("a/2.cfg", "Quay,relay 8"), False),
        (("a/1.cfg", "Quay,relay 7"), ("a/2.cfg", "Mill,relay 7"), False),
        (("a/1.cfg", "X_141204_0701.CFG,S40 21B"), ("a/2.cfg", "X_150101_0900.CFG,S40 21B"), True),
        (("a/1.cfg", "Quay 260317_094105,7"), ("a/2.cfg", "Quay 260318_101500,7"), True),
        (("bay1/1.cfg", ","), ("bay2/1.cfg", ","), False),
        (("bay1/1.cfg", "Relay 1,850-EP5"), ("bay2/1.cfg", "Relay 1,850-EP5"), False),
        (("bay1/2026/03/1.cfg", "STATION_NAME,R"), ("bay1/2026-04-01/2.cfg", "STATION_NAME,R"), True),
    ],
)
def test_records_share_a_key_only_if_they_come_from_one_relay(tmp_path, first, second, is_same_relay):
    first_key, second_key = (read_circuits(tmp_path / name, *rest)[0].key for name, *rest in (first, second))

    assert (first_key == second_key) == is_same_relay


def test_buses_with_the_same_channel_names_are_distinct(tmp_path):
    first, second = read_circuits(tmp_path / "1.cfg", names=("VA", "VB", "VC") * 2)

    assert (first.name, second.name) == (
        "Quay / relay 7 (VA, VB, VC)",
        "Quay / relay 7 (VA #2, VB #2, VC #2)",
    )
    assert first.key != second.key


def test_array_is_named_after_its_file(tmp_path):
    circuits = []
    for name in "one.npy", "two.npy":
        np.save(tmp_path / name, VOLTS)
        circuits += open_recording(tmp_path / name, SignalOptions(rate=4000)).circuits

    assert circuits[0].name == "one.npy (1, 2, 3)"
    assert circuits[0].key != circuits[1].key
