"""Random mutation of bytes and values, and a record of how the code under test responds."""

import math
import re
import signal
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from random import Random
from typing import Any

import msgpack

_CPU_TIMEOUT_S = 5.0  # For an input of a few kilobytes.
_NUMBER = re.compile(rb"-?\d+\.?\d*")
_NUMERALS = (
    b"0 -1 1 2 0.000001 1e-320 1e308 1e999 nan -inf 65536 4294967296 99999999999999999999 0x10 1,5".split()
)
_BYTE_PATTERNS = (
    *(b"\0", b"\xff" * 4, b"\0" * 4, b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f", b"\x80"),
    *(b"\n", b",", b'"', b"\xef\xbb\xbf"),
)
_VALUES: tuple[object, ...] = (
    *(None, True, False, 0, 1, -1, 255, 2**31, 2**62 - 1, 2**63, 2**64 - 1),
    *(0.0, -0.5, 1e-320, 1e308, math.nan, math.inf),
    *("", "\0", "\x1b[2J", "../..", "<b>", "x" * 64, "x" * 400, b"", b"\xff" * 32, bytes(64)),
    *([], [[]], [1, 0], [2**61, 2**61], [0] * 300, {}, {"kind": "hello"}, msgpack.Timestamp(2**40)),
)


def mutate_bytes(content: bytes, rng: Random) -> bytes:
    """Return bytes that differ from `content`. Mutations are biased toward the header."""
    mutant = bytearray(content)
    while mutant == content or rng.random() < 0.4:
        index = rng.randrange(min(len(mutant), rng.choice((64, 512, len(mutant)))) + 1)
        span = rng.choice((1, 2, 4, 16, 256))
        match rng.randrange(8):
            case 0 | 1 if index < len(mutant):
                mutant[index] ^= 1 << rng.randrange(8)
            case 2:
                mutant[index : index + span] = rng.randbytes(span)
            case 3:
                del mutant[index : rng.choice((index + span, index + span, None))]
            case 4:
                start = rng.randrange(len(mutant) + 1)
                mutant[index:index] = mutant[start : start + span]
            case 5 | 6 if number := _NUMBER.search(mutant, index):
                mutant[slice(*number.span())] = rng.choice(_NUMERALS)
            case _:
                pattern = rng.choice(_BYTE_PATTERNS)
                mutant[index : index + rng.choice((0, len(pattern)))] = pattern
    return bytes(mutant)


def mutate_value(value: Any, rng: Random) -> Any:
    """Return the decoded message `value` with one element, at any depth, replaced or removed."""
    if value and isinstance(value, dict) and rng.random() < 0.95:
        key = rng.choice(list(value))
        remaining = {name: part for name, part in value.items() if name != key}
        return remaining if rng.random() < 0.1 else remaining | {key: mutate_value(value[key], rng)}
    if value and isinstance(value, list) and rng.random() < 0.7:
        index = rng.randrange(len(value))
        return [*value[:index], mutate_value(value[index], rng), *value[index + 1 :]]
    if isinstance(value, bytes) and rng.random() < 0.6:
        return mutate_bytes(value, rng)
    same_type = [other for other in _VALUES if type(other) is type(value)]
    return rng.choice(same_type if same_type and rng.random() < 0.6 else _VALUES)


@dataclass
class FuzzReport:
    cases: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    # The first failing case, by exception type and line.
    faults: dict[str, str] = field(default_factory=dict)
    slowest_s: float = 0.0

    def to_json(self) -> dict[str, object]:
        counts = {"cases": self.cases, "outcomes": self.outcomes}
        return {**counts, "faults": self.faults, "slowest_s": self.slowest_s}

    @contextmanager
    def run_case(self, name: str) -> Iterator[None]:
        """Record any exception or CPU timeout in the block as a fault. Only for the main thread."""
        self.cases += 1
        start_s, previous_handler = time.process_time(), signal.signal(signal.SIGPROF, _raise_timeout)
        signal.setitimer(signal.ITIMER_PROF, _CPU_TIMEOUT_S)
        try:
            yield
        except (Exception, _CpuTimeout) as error:
            frames = traceback.extract_tb(error.__traceback__)
            *_, last_frame = (f for f in frames if "pqd_" in f.filename and f.name != "_raise_timeout")
            kind = f"{type(error).__name__} in {last_frame.filename.rpartition('/')[2]}:{last_frame.lineno}"
            self.faults.setdefault(kind, f"{name}: {error}"[:300])
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(signal.SIGPROF, previous_handler)
            self.slowest_s = max(self.slowest_s, time.process_time() - start_s)


class _CpuTimeout(BaseException):
    """A `BaseException`, so that `except Exception` in the code under test does not catch it."""


def _raise_timeout(*_: object) -> None:
    raise _CpuTimeout
