"""Runs training in a child process at low priority, to isolate its CPU and memory use from the monitor.

`ProcessPoolExecutor` does not fit: it adds a resource-tracker process, and both children survive a SIGKILL of
the agent. This child exits when its socket closes.
"""

import importlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from pqd_shared.arrays import Vector

_NICENESS = 10
_JOB_TIMEOUT_S = 3600  # A small board trains the largest network in a few minutes.


@dataclass(frozen=True)
class JobResult:
    job_key: object
    result: Vector | None
    error: str | None = None


class TrainerProcess:
    """Runs jobs in order. The child starts with the first job, and runs until `stop_process`."""

    def __init__(self, on_result: Callable[[JobResult], None]) -> None:
        self._on_result = on_result
        self._executor = ThreadPoolExecutor(1, "trainer")
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._latest_keys: dict[type, object] = {}
        self._queued_jobs: dict[type, tuple[object, Callable[[], Vector]]] = {}
        self._is_stopped = True

    def submit_job(self, job_key: object, job: Callable[[], Vector]) -> None:
        """Queue `job`, which must be picklable. It supersedes any job whose key has the same type."""
        key_type, self._is_stopped = type(job_key), False
        self._latest_keys[key_type], self._queued_jobs[key_type] = job_key, (job_key, job)
        self._executor.submit(self._run_job, key_type)

    def start_process(self) -> None:
        """Start the child ahead of a job that is expected soon."""
        if self._is_stopped:
            self._is_stopped = False
            self._executor.submit(self._ensure_child)

    def cancel_job(self, key_type: type) -> None:
        """Drop the queued job whose key is a `key_type`. A running one is no longer `is_current`."""
        self._latest_keys.pop(key_type, None)
        self._queued_jobs.pop(key_type, None)

    def is_current(self, job_key: object) -> bool:
        return self._latest_keys.get(type(job_key)) is job_key

    def stop_process(self) -> None:
        """Kill the child after the jobs that are already queued."""
        if not self._is_stopped:
            self._is_stopped = True
            self._executor.submit(self._kill_child)

    def close(self) -> None:
        self._queued_jobs.clear()
        if child := self._child:
            child[0].kill()
        self._executor.shutdown()
        self._kill_child()

    def _run_job(self, key_type: type) -> None:
        if (entry := self._queued_jobs.pop(key_type, None)) is None:
            return
        job_key, job = entry
        try:
            connection = self._ensure_child()
            connection.send(job)
            if not connection.poll(_JOB_TIMEOUT_S):
                raise TimeoutError
            result, error = connection.recv()
        except TimeoutError:
            self._kill_child()
            result, error = None, f"the training process hung for {_JOB_TIMEOUT_S:g} s, and was killed"
        except EOFError, OSError:
            self._kill_child()
            result, error = None, "the training process ended"
        self._on_result(JobResult(job_key, result, error))

    def _ensure_child(self) -> Connection:
        self._child = self._child or _start_child()
        return self._child[1]

    def _kill_child(self) -> None:
        child, self._child = self._child, None
        if child:
            child[0].kill()
            child[0].wait()
            child[1].close()


def _start_child() -> tuple[subprocess.Popen[bytes], Connection]:
    parent_socket, child_socket = socket.socketpair()
    with child_socket:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(child_socket.fileno())],
            pass_fds=[child_socket.fileno()],
            stdin=subprocess.DEVNULL,  # The parent's may be a source's pipe.
            stdout=subprocess.DEVNULL,
            process_group=0,  # Ctrl-C is for the parent, which ends the child itself.
        )
    return process, Connection(parent_socket.detach())


def _serve_jobs(connection: Connection) -> None:
    os.nice(_NICENESS)
    importlib.import_module("pqd_shared.learning.local")  # Preloaded while idle.
    with suppress(EOFError, OSError):  # The parent has exited.
        while True:
            job = connection.recv()
            try:
                reply: tuple[object, str | None] = job(), None
            except Exception as error:
                reply = None, repr(error)
            connection.send(reply)


if __name__ == "__main__":
    _serve_jobs(Connection(int(sys.argv[1])))
