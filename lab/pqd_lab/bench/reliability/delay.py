"""The monitor's latency while the site runs real training."""

import json
import os
import subprocess
import time
from contextlib import suppress
from itertools import islice

import numpy as np

from pqd_lab.bench.reliability import instrumented
from pqd_lab.bench.reliability.measurement import Measurement
from pqd_lab.testing.process_group import ProcessGroup
from pqd_lab.testing.service_processes import build_pipe_options, write_small_dataset
from pqd_shared.synthesis.stream.disturbances import iter_demo_disturbances
from pqd_shared.synthesis.stream.simulator import VoltageSimulator

_SUPPLY = VoltageSimulator()
_BLOCK_S = 0.02


def measure_delay(group: ProcessGroup, seconds: float, defense: str) -> Measurement:
    """Write `seconds` of signal in real time, as an ADC does: a block is dropped if the pipe is full."""
    coordinator = group.start_coordinator("--rounds", 10**6, "--defense", defense)
    trace = group.directory / "trace.json"
    command = instrumented.build_command("pqd_agent", trace_path=str(trace))
    options = "--data", write_small_dataset(group, 100), *build_pipe_options(_SUPPLY), "--stall-seconds", 3600
    agent = group.start("mg1", *command, "start", "--site", "mg1", "--json", *options, stdin=subprocess.PIPE)
    block_size = round(_BLOCK_S * _SUPPLY.rate_hz)
    stream = _SUPPLY.iter_blocks(block_size, iter_demo_disturbances(_SUPPLY.seed))
    stream = islice(stream, round(seconds / _BLOCK_S))
    blocks, written_s = [volts.astype("<f4").tobytes() for volts in stream], []
    coordinator.read_line("round")
    assert agent.popen.stdin
    with agent.popen.stdin as pipe:
        os.set_blocking(pipe.fileno(), False)
        start_s = time.monotonic()
        for index, block in enumerate(blocks):
            time.sleep(max(start_s + index * _BLOCK_S - time.monotonic(), 0))
            with suppress(BlockingIOError):
                write_time_s = time.monotonic()
                os.write(pipe.fileno(), block)  # Below PIPE_BUF, so the write is atomic.
                written_s.append(write_time_s)
        rounds = len(coordinator.list_lines("round")) - 1
    agent.wait_for_exit()
    ends_s, processed_s = np.array(json.loads(trace.read_text())).T
    processed_s = processed_s[np.searchsorted(ends_s, (np.arange(len(written_s)) + 0.999) * _BLOCK_S)]
    median_ms, p99_ms, max_ms = (np.percentile(processed_s - written_s, [50, 99, 100]) * 1000).tolist()
    dropped_count = (len(blocks) - len(written_s)) * block_size
    return Measurement(
        "delay",
        {"seconds": seconds, "rounds": rounds, "dropped_samples": dropped_count}
        | {"median_ms": median_ms, "p99_ms": p99_ms, "worst_ms": max_ms},
        "{seconds:g} s of signal during {rounds} rounds of training: {dropped_samples} samples dropped. A "
        "block was classified and stored after {median_ms:.1f} ms at the median, {p99_ms:.1f} ms at the 99th "
        "percentile and {worst_ms:.0f} ms at worst.",
        {"Samples were dropped.": dropped_count > 0},
    )
