import signal
from functools import partial

import psutil

from support.live import wait_until
from support.machine import get_command_path


def list_demo_processes(directory):
    """Return the processes whose PQD_HOME is in a demo's temporary directory under `directory`."""
    processes = psutil.process_iter(["environ"], ad_value={})
    return [
        p for p in processes if p.info["environ"].get("PQD_HOME", "").startswith(f"{directory}/pqd-demo-")
    ]


def test_demo_accuses_the_poisoners_beats_fedavg_and_cleans_up(process_group, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    demo = process_group.start("demo", *get_command_path("pqd-lab", "demo", "--json"))

    comparison = demo.read_line("comparison", 180)
    demo.wait_for_exit()

    assert sorted(comparison["accused"]) == ["mg2", "mg5"]
    assert comparison["defended"] > max(0.97, comparison["undefended"] + 0.02)
    assert {"round", "event", "listening"} <= {line["type"] for line in demo.lines}
    assert not list_demo_processes(tmp_path)
    assert not list(tmp_path.glob("pqd-demo-*"))


def test_ctrl_c_leaves_no_process_behind(process_group, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
    demo = process_group.start(
        "demo", *get_command_path("pqd-lab", "demo", "--json"), preexec_fn=restore_sigint
    )
    wait_until(lambda: len(list_demo_processes(tmp_path)) >= 12)  # With the broker and the five trainers.

    demo.popen.send_signal(signal.SIGINT)

    assert demo.popen.wait(30) != 0
    assert not list_demo_processes(tmp_path)
    assert "Traceback" not in demo.log.read_text()
