"""Write the fixture `released-3b32f27.tar.xz`. Run it with the Python of an installation of that commit.

    RELEASE/.venv/bin/python write_released_state.py released-3b32f27.tar.xz

Its imports use the module names of that commit, so never rename them.
Every key, token and password in the fixture is derived from the text "TEST ONLY".
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from pqd_lab.processes import Fleet, python

from pqd_shared.protocol.invites import BrokerAccess, Invite
from pqd_shared.protocol.keys import Identity

PASSPHRASE = "pässwörd123"
RATE_HZ = 1600
SETTINGS = f"""\
rate = {RATE_HZ}
frequency = 50
nominal = 230
phases = 3
timezone = "Europe/Berlin"
share-events = true
alarm-topic = "plant/voltage"
alarm-broker = "mqtt://127.0.0.1:1"

[thresholds]
sag-pu = 0.88
"""


def make_secret(owner):
    return f"TEST ONLY {owner} ".encode().ljust(64, b".")


def write_secrets(directory):
    directory.mkdir(parents=True)
    (directory / "identity.key").write_bytes(make_secret(directory.name))
    (directory / "token").write_text("TEST-ONLY")


def write_samples(path):
    """Two sags, a swell, and an interruption that is still open when the input ends."""
    times_s = np.arange(6 * RATE_HZ) / RATE_HZ
    gains = np.ones((len(times_s), 3))
    for start_s, end_s, gain, phases in [
        (1, 1.2, 0.5, [0]),
        (2, 2.1, 1.15, [1]),
        (3, 3.1, 0.8, [1, 2]),
        (5.7, 6, 0, [0, 1, 2]),
    ]:
        gains[np.ix_((times_s >= start_s) & (times_s < end_s), phases)] = gain
    angles = 2 * np.pi * (50 * times_s[:, None] - np.arange(3) / 3)
    (230 * np.sqrt(2) * gains * np.sin(angles)).astype("<f4").tofile(path)


def write_state(directory):
    home = directory / "home"
    coordinator_directory, site_directory = home / "coordinator", home / "sites" / "mg1"
    write_secrets(coordinator_directory)
    write_secrets(site_directory)
    (coordinator_directory / "broker-password").write_text("TEST-ONLY")
    (coordinator_directory / "settings.toml").write_text("deadline = 200\n")
    (site_directory / "settings.toml").write_text(SETTINGS)
    identity = Identity(make_secret("coordinator"))
    Invite(
        site=None,
        expires=None,
        broker=BrokerAccess(host="127.0.0.1", port=1),
        signing_key=identity.signing_key,
        sealing_key=identity.sealing_key,
        secret=make_secret("invite"),
    ).write(coordinator_directory / "local-invite.json")

    def run_command(module, *arguments, **options):
        environment = os.environ | {"PQD_HOME": str(home)}
        subprocess.run([*python(module), *arguments], cwd=directory, env=environment, check=True, **options)

    def run_agent(*arguments, **options):
        run_command("pqd_agent", *arguments, "--site", "mg1", **options)

    write_samples(directory / "samples")
    with (directory / "samples").open("rb") as samples:
        run_agent("start", "--source", "-", stdin=samples)
    run_agent("label", "1", "--confirm", "--note", "Fault on feeder 7")
    run_agent("label", "1", "Sag_with_Harmonics", "--cycles", "A9")
    run_agent("label", "2", "--confirm")
    run_agent("silence", "flicker", "--for", "31d", "--circuit", "0")
    run_command("pqd_lab", "generate", "data", "--per-class", "10")
    with Fleet(directory) as process_group:
        coordinator = process_group.coordinator("--rounds", 2)
        coordinator.next("listening")
        process_group.agent("mg1", "--data", directory / "data")
        coordinator.finish(300)

    (directory / "passphrase-cp1252").write_bytes(PASSPHRASE.encode("cp1252") + b"\r\n")
    (directory / "passphrase-utf8").write_bytes(PASSPHRASE.encode())
    run_agent("backup", "mg1.backup", "--passphrase-file", "passphrase-cp1252")
    run_command("pqd_coordinator", "backup", "coordinator.backup", "--passphrase-file", "passphrase-utf8")
    with (directory / "events.jsonl").open("w") as output:
        run_agent("events", "--json", stdout=output)


def main():
    with tempfile.TemporaryDirectory() as name:
        write_state(directory := Path(name))
        with tarfile.open(sys.argv[1], "w:xz") as archive:
            for pattern in "home", "*.backup", "passphrase-*", "events.jsonl":
                for path in sorted(directory.glob(pattern)):
                    archive.add(path, path.name)


if __name__ == "__main__":
    main()
