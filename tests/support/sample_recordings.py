"""A small recording in each format, for the fuzzer: `python -m support.sample_recordings DIR`."""

import sys
from pathlib import Path

import numpy as np
from scipy.io import wavfile

from pqd_lab.testing.recording_writers import (
    encode_comtrade,
    encode_sampled_values,
    save_capture,
    save_record,
)
from support.recordings import make_three_phases

RATE_HZ = 1600


def write_samples(directory):
    directory.mkdir(exist_ok=True)
    volts = make_three_phases(0.12, RATE_HZ, sag=(0.06, 0.1, 0.5))
    time_s = np.arange(len(volts)) / RATE_HZ
    for encoding in "ASCII", "BINARY", "FLOAT32":
        save_record(directory / f"{encoding.lower()}.cfg", *encode_comtrade(volts, encoding, RATE_HZ))
    save_record(directory / "stamped.cfg", *encode_comtrade(volts, "BINARY32", stamps_us=time_s * 1e6))
    config, data = encode_comtrade(volts, "BINARY", RATE_HZ, year="2013")
    sections = f"--- file type: CFG ---\r\n{config}--- file type: DAT BINARY: {len(data)} ---\r\n"
    (directory / "single.cff").write_bytes(sections.encode() + data)
    rows = [f"{row_s:.6f},{a:.1f},{b:.1f},{c:.1f}\n" for row_s, (a, b, c) in zip(time_s, volts, strict=True)]
    (directory / "plain.csv").write_text("time,Va,Vb,Vc\n" + "".join(rows))
    dated = "".join("04.03.2026 10:00:0" + row.replace(",", ";").replace(".", ",") for row in rows)
    (directory / "logger.csv").write_text("Feeder 7\nTime;U1 [V];U2 [V];U3 [V]\n" + dated)
    np.save(directory / "array.npy", volts.astype("<f4"))
    wavfile.write(directory / "counts.wav", RATE_HZ, (volts * 50).astype("<i2"))
    wavfile.write(directory / "floats.wav", RATE_HZ, volts.astype("<f4"))
    for name in "bus.pcap", "next.pcapng":
        save_capture(directory / name, encode_sampled_values(make_three_phases(0.044), per_frame=8))
    return directory


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
