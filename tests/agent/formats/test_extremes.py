"""An extreme number at any position of a text file gives samples or an InputError."""

import re
from contextlib import suppress

import pytest

from pqd_shared.errors import InputError
from support.recordings import read_segments
from support.sample_recordings import write_samples

EXTREMES = b"1e-320", b"1e308", b"-inf"


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("name", "number_count"), [("stamped.cfg", 60), ("ascii.dat", 12), ("plain.csv", 8)])
def test_extreme_number_is_accepted_or_rejected_cleanly(tmp_path, name, number_count):
    path = write_samples(tmp_path / "samples") / name
    content, accepted_count = path.read_bytes(), 0

    for number in list(re.finditer(rb"-?\d+\.?\d*", content))[:number_count]:
        for extreme in EXTREMES:
            path.write_bytes(content[: number.start()] + extreme + content[number.end() :])
            with suppress(InputError):
                accepted_count += bool(read_segments(path))

    assert accepted_count


def test_implausibly_close_timestamps_are_rejected(tmp_path):
    (tmp_path / "v.csv").write_text("Time (s),Va\n" + "".join(f"{n}e-320,{(-1) ** n}\n" for n in range(50)))

    with pytest.raises(InputError, match="too close to be real"):
        read_segments(tmp_path / "v.csv")
