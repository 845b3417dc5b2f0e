"""The product's commands as real processes, none of which outlives its `ProcessGroup`."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from pqd_shared.errors import PqdError

_STOP_TIMEOUT_S = 10


class Process:
    """A child process. Its JSON output is collected in `lines`, and its stderr is appended to `log`."""

    def __init__(self, arguments: Sequence[object], home: Path, log: Path, **options: Any) -> None:
        self.log = log
        self.lines: list[dict[str, Any]] = []
        self._unread: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        with log.open("ab") as log_file:
            self.popen: subprocess.Popen[bytes] = subprocess.Popen(
                [str(argument) for argument in arguments],
                env=os.environ | {"PQD_HOME": str(home)},
                stdout=subprocess.PIPE,
                stderr=log_file,
                process_group=0,  # Ctrl-C reaches only the parent, which stops each child.
                stdin=options.pop("stdin", subprocess.DEVNULL),
                **options,
            )
        threading.Thread(target=self._collect_lines, daemon=True).start()

    def list_lines(self, kind: str) -> list[dict[str, Any]]:
        """Return every line of type `kind` so far, whether or not it has been read."""
        return [line for line in self.lines if line["type"] == kind]

    def iter_lines(self, kind: str, timeout_s: float = 120) -> Iterator[dict[str, Any]]:
        """Yield unread lines of type `kind` until the process exits, waiting up to `timeout_s` for each."""
        while True:
            deadline_s = time.monotonic() + timeout_s
            try:
                line: dict[str, Any] | None = {"type": None}
                while line and line["type"] != kind:
                    line = self._unread.get(timeout=max(deadline_s - time.monotonic(), 0))
            except queue.Empty:
                raise self._build_error(f"printed no {kind} line in {timeout_s:g} s") from None
            if line is None:
                self._unread.put(None)
                return
            yield line

    def read_line(self, kind: str, timeout_s: float = 120) -> dict[str, Any]:
        for line in self.iter_lines(kind, timeout_s):
            return line
        raise self._build_error(f"exited without a {kind} line")

    def wait_for_exit(self, timeout_s: float = 120) -> None:
        """Wait up to `timeout_s` for the process to exit. Raise `PqdError` if its status is not 0."""
        if (status := self.popen.wait(timeout_s)) != 0:
            raise self._build_error(f"exited with status {status}")

    def stop(self) -> int:
        self.popen.terminate()
        try:
            return self.popen.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return self.kill()

    def kill(self) -> int:
        self.popen.kill()
        return self.popen.wait()

    def _collect_lines(self) -> None:
        assert self.popen.stdout
        with self.popen.stdout as output:
            for text in output:
                if text.startswith(b"{") and text.endswith(b"\n"):
                    self.lines.append(json.loads(text))
                    self._unread.put(self.lines[-1])
        self._unread.put(None)

    def _build_error(self, description: str) -> PqdError:
        return PqdError(f"{self.log.stem} {description}. Its log ends:\n{self.log.read_text()[-2000:]}")


class ProcessGroup:
    """Processes that share the `PQD_HOME` `directory`/home, unless `start` is given another `home`."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.home = directory, directory / "home"
        self.processes: list[Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.popen.terminate()
        for process in self.processes:
            process.stop()

    def start(self, name: str, *arguments: object, home: Path | None = None, **options: Any) -> Process:
        process = Process(arguments, home or self.home, self.directory / f"{name}.log", **options)
        self.processes.append(process)
        return process

    def start_coordinator(self, *arguments: object, **options: Any) -> Process:
        command = *build_module_command("pqd_coordinator"), "serve", "--json"
        return self.start("coordinator", *command, *arguments, **options)

    def start_agent(self, site: str, *arguments: object, **options: Any) -> Process:
        command = *build_module_command("pqd_agent"), "start", "--site", site, "--json"
        return self.start(site, *command, *arguments, **options)


def read_peak_memory_mb(pid: int) -> float:
    """Return the peak resident size of process `pid`. Linux only, where psutil does not report it."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def build_module_command(module: str) -> list[str]:
    """The command that runs a module of this installation."""
    return [sys.executable, "-P", "-m", module]
