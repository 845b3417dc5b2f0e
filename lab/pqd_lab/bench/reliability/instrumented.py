"""Runs `pqd-agent` or `pqd-coordinator` with the patches that a benchmark needs. See `build_command`."""

import atexit
import json
import signal
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from threading import Event
from typing import Any
from unittest.mock import patch

from pqd_lab.testing.process_group import build_module_command

ADVANCE_CLOCK_SIGNAL, REWIND_CLOCK_SIGNAL = signal.SIGUSR1, signal.SIGUSR2


def build_command(
    package: str, training_s: float | None = None, shift_clock: bool = False, trace_path: str | None = None
) -> list[str]:
    """Return the command that runs `package`'s CLI with these patches.

    `training_s` replaces the trainer with a sleep of that length. With `shift_clock`, the two signals move
    the wall clock by a day. `trace_path` receives each block's (end time, monotonic time when processed).
    """
    return [*build_module_command(__name__), json.dumps([package, training_s, shift_clock, trace_path])]


def _install_clock_signals() -> None:
    import time_machine

    clock = time_machine.travel(time.time()).start()
    signal.signal(ADVANCE_CLOCK_SIGNAL, lambda *_: clock.shift(86_400))
    signal.signal(REWIND_CLOCK_SIGNAL, lambda *_: clock.shift(-86_400))


def _install_stub_trainer(training_s: float) -> None:
    from pqd_agent import service
    from pqd_lab.testing.stub_client import run_stub_training

    trainer = partial(run_stub_training, training_s)
    patch.object(service, "run_agent", partial(service.run_agent, trainer=trainer)).start()


def _install_pipe_trace(trace_path: Path) -> None:
    from pqd_agent.sources.items import SampleBatch
    from pqd_agent.sources.pipe import PipeSource

    read_items, trace = PipeSource.read_items, list[tuple[float, float]]()
    atexit.register(lambda: trace_path.write_text(json.dumps(trace)))

    def read_traced_items(source: PipeSource, stop: Event) -> Iterator[Any]:
        for item in read_items(source, stop):
            yield item
            if isinstance(item, SampleBatch):
                trace.append((item.block.end_s, time.monotonic()))

    patch.object(PipeSource, "read_items", read_traced_items).start()


def main() -> None:
    package, training_s, shift_clock, trace_path = json.loads(sys.argv.pop(1))
    if shift_clock:
        _install_clock_signals()
    if training_s is not None:
        _install_stub_trainer(training_s)
    if trace_path:
        _install_pipe_trace(Path(trace_path))
    resolve_name(f"{package}.cli:main")()


if __name__ == "__main__":
    main()
