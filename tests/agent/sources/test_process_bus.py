"""9-2LE over a veth pair in a private network namespace."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pqd_agent.sources import process_bus
from pqd_lab.testing.recording_writers import encode_sampled_values
from support.machine import ROOT, skip_unless
from support.monitoring import run_monitoring
from support.recordings import make_three_phases

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net"]
CREATE_VETH_PAIR = (
    "ip link add name unit type veth peer name site && ip link set dev unit up && ip link set dev site up"
)
SMALL_BUFFER_BYTES = 1_200_000  # Overflows during stream discovery, unless the receiver thread drains it.


def test_each_stream_gives_its_sags_and_gaps_with_a_small_socket_buffer(tmp_path):
    skip_unless(shutil.which("unshare") and shutil.which("ip"), "unshare and ip are not installed")
    probe = subprocess.run(
        [*UNSHARE_COMMAND, "sh", "-c", CREATE_VETH_PAIR], capture_output=True, text=True, check=False
    )
    skip_unless(probe.returncode == 0, f"a veth pair cannot be made in a new namespace: {probe.stderr}")

    child = subprocess.run(
        [
            *UNSHARE_COMMAND,
            "sh",
            "-c",
            f'{CREATE_VETH_PAIR} && exec "$@"',
            "sh",
            sys.executable,
            __file__,
            tmp_path,
        ],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        stdout=subprocess.PIPE,
        timeout=60,
        check=True,
    )

    events = json.loads(child.stdout)
    assert [(event["circuit"], event["kind"]) for event in events[:2]] == [(1, "sag"), (0, "gap")]
    assert events[0]["magnitude_pu"] == pytest.approx(0.5, abs=0.01)
    assert events[1]["duration_s"] == pytest.approx(0.01)
    assert {(event["circuit"], event["kind"], event["open"]) for event in events[2:]} == {
        (0, "gap", True),
        (1, "gap", True),
    }


def send_and_monitor_frames(directory):
    process_bus._BUFFER_BYTES = SMALL_BUFFER_BYTES
    lossy = encode_sampled_values(make_three_phases(1.2), stream="MU01", vlan=False)
    frames = sorted(
        encode_sampled_values(make_three_phases(1.2, sag=(0.4, 0.6, 0.5)), stream="MU02")
        + lossy[:3600]
        + lossy[3640:]
    )
    with (
        run_monitoring("sv:site", directory, nominal=230, stall_seconds=0.7) as site,
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender,
    ):
        link = subprocess.run(["ip", "-d", "-j", "link", "show", "site"], capture_output=True, check=True)
        assert json.loads(link.stdout)[0]["promiscuity"] == 1  # Or a VLAN filter could drop the stream.
        sender.bind(("unit", 0))
        offset_s = time.monotonic() - frames[0][0]
        for due_s, frame in frames:
            if (early_s := due_s + offset_s - time.monotonic()) > 0:
                time.sleep(early_s)
            sender.send(frame)
        site.wait_until(
            lambda: sum(event.kind == "gap" and event.start_s > 1.1 for event in site.announced) == 2
        )
    print(json.dumps([event.to_json() for event in site.get_final_events()]))


if __name__ == "__main__":
    send_and_monitor_frames(Path(sys.argv[1]))
