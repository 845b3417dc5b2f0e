"""A reference three-phase signal, and a reader for recordings of it."""

import numpy as np

from pqd_agent.formats.recording import open_recording
from pqd_agent.signal_options import SignalOptions


def make_three_phases(seconds=1.0, rate_hz=4000, sag=None, frequency_hz=50):
    """Return a 230 V supply. `sag` is (start_s, end_s, residual_pu), on phase A."""
    time_s = np.arange(round(seconds * rate_hz)) / rate_hz
    volts = 230 * np.sqrt(2) * np.sin(2 * np.pi * (frequency_hz * time_s[:, None] - np.arange(3) / 3) + 0.3)
    if sag:
        volts[(sag[0] <= time_s) & (time_s < sag[1]), 0] *= sag[2]
    return volts


def read_segments(path, circuit=0, **options):
    """Return (start_s, rate_hz, volts) for each contiguous segment of `circuit`."""
    runs = []
    for _, block in open_recording(path, SignalOptions(**options)).iter_blocks([circuit]):
        if runs and block.is_contiguous_with(runs[-1][-1]):
            runs[-1].append(block)
        else:
            runs.append([block])
    return [(run[0].start_s, run[0].rate_hz, np.concatenate([b.values for b in run])) for run in runs]
