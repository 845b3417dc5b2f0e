"""A service's standard streams, in a real process."""

import os
import pty
import signal
import subprocess
import sys
import threading

import pytest

from pqd_shared.cli.buffered_output import BufferedOutput
from pqd_shared.cli.terminal import print_listening

LINE_COUNT = 5000  # Several times the capacity of a pipe.
SERVICE = f"""
import logging, pathlib, sys
from pqd_shared.cli.terminal import prepare_service, print_json
logging.basicConfig()
stop = prepare_service()
for index in range({LINE_COUNT}):
    print_json("event", {{"id": index, "text": "x" * 50}})
    if sys.argv[2] == "log":
        logging.warning("x" * 50)
pathlib.Path(sys.argv[1]).write_text("done")
if sys.argv[2] == "log":
    stop.wait()
"""


def run_until_printed(tmp_path, mode, **options):
    os.mkfifo(marker := tmp_path / "marker")
    process = subprocess.Popen([sys.executable, "-c", SERVICE, marker, mode], **options)
    reader = threading.Thread(target=marker.read_text, daemon=True)
    reader.start()
    reader.join(30)
    if reader.is_alive():
        process.kill()
    return process


def test_blocked_reader_does_not_block_the_service_or_its_shutdown(tmp_path):
    with run_until_printed(tmp_path, "log", stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.send_signal(signal.SIGTERM)

        assert process.wait(20) == 0


def test_slow_reader_gets_every_line(tmp_path):
    with run_until_printed(tmp_path, "exit", stdout=subprocess.PIPE) as process:
        assert len(process.stdout.readlines()) == LINE_COUNT


@pytest.mark.parametrize("cause", ["No space left on device", "Broken pipe"])
def test_failing_output_is_logged_once_with_its_cause(tmp_path, cause):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open("/dev/full", "w") as full, open(write_end, "w") as closed:  # noqa: PTH123
        stdout = closed if cause == "Broken pipe" else full
        process = run_until_printed(tmp_path, "exit", stdout=stdout, stderr=subprocess.PIPE, text=True)
        errors = process.communicate(timeout=20)[1]

    assert (process.returncode, errors.count(cause)) == (0, 1)
    assert f"{LINE_COUNT} lines could not be written" in errors


def test_line_over_buffer_limit_is_dropped_entirely(tmp_path):
    with (tmp_path / "output").open("w") as stream:
        output = BufferedOutput(stream, "output", max_bytes=10)
        for text in "a", "b\n", "c" * 20, "\n", "d\n":
            output.write(text)
        output.drain_buffer(threading.Event())

    assert (tmp_path / "output").read_text() == "ab\nd\n"


def test_token_is_printed_only_to_a_terminal_or_as_json(capsys, monkeypatch):
    url = "http://127.0.0.1:8700/?token=secret"
    print_listening(False, url)
    print_listening(True, url)
    text, as_json = capsys.readouterr().out.splitlines()
    controller, terminal = pty.openpty()
    with open(controller, "rb", buffering=0) as screen, open(terminal, "w") as stdout:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdout", stdout)
        print_listening(False, url)
        on_terminal = screen.readline().decode()

    assert ("secret" in text, "8700" in text, url in as_json, url in on_terminal) == (False, True, True, True)
