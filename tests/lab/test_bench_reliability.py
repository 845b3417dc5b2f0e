"""Short, seeded runs of the reliability benchmarks, and tests that their checks can fail."""

import pytest

from pqd_lab.bench.reliability import mutation
from pqd_lab.bench.reliability.chaos import FAULTS
from pqd_lab.bench.reliability.fuzz_messages import fuzz_messages
from pqd_lab.bench.reliability.fuzz_recordings import fuzz_recordings
from pqd_lab.testing.audit import Audit
from pqd_shared.protocol import frames
from support.live import find_mosquitto
from support.machine import parse_json_lines, run_command
from support.sample_recordings import write_samples


def run_bench(*arguments):
    completed = run_command("pqd-lab", "bench", *arguments, "--json", timeout=900)
    assert completed.returncode == 0, completed.stderr
    return parse_json_lines(completed.stdout)


def test_federation_recovers_from_every_fault_without_data_loss():
    find_mosquitto()

    (result,) = run_bench("chaos", "--faults", len(FAULTS) + 3, "--defense", "median")

    assert result["faults"].keys() == FAULTS.keys()
    assert result["violations"] == []
    assert min(result["versions"], result["events"], result["labels"]) > 0


def test_every_pooled_client_sends_an_update():
    find_mosquitto()

    (result,) = run_bench("scale", "--sites", 30)

    assert result["answered"] == 30


def test_soak_finds_no_violation_with_or_without_a_coordinator():
    options = "--rounds", 20, "--hours", 0.5, "--days", 1, "--seconds", 0, "--defense", "median"

    data, rounds, signal = run_bench("soak", *options)

    assert 0 < data["converged_mb"] * 31 < 50
    assert rounds["published"] == 20
    assert signal["sags_reported"] == signal["sags"] == 60
    assert 0 < signal["captures_mb"] <= signal["budget_mb"]


def test_mutated_messages_cause_no_crash_and_no_accepted_forgery():
    result = fuzz_messages(2000, seed=1)

    assert result.faults == {}
    assert set(result.outcomes) == {"forged and refused", "signed and refused", "signed and valid"}


def test_mutated_recordings_are_read_or_raise_input_error(tmp_path):
    result = fuzz_recordings(write_samples(tmp_path / "samples"), 500, seed=1)

    assert result.faults == {}
    assert set(result.outcomes) == {"read", "analysed", "refused"}


def test_fuzzer_detects_missing_signature_verification(monkeypatch):
    monkeypatch.setattr(frames, "verify_signature", lambda *_: True)

    assert any(kind.startswith("AcceptedForgery") for kind in fuzz_messages(200, seed=1).faults)


def test_fuzzer_detects_an_infinite_loop(monkeypatch):
    monkeypatch.setattr(mutation, "_CPU_TIMEOUT_S", 0.05)
    result = mutation.FuzzReport()

    with result.run_case("endless"):
        while True:
            pass

    assert [kind.split()[0] for kind in result.faults] == ["_CpuTimeout"]


@pytest.mark.parametrize(
    ("statement", "violation"),
    [
        ("DELETE FROM models WHERE counter = 1", "Model 1.1 is lost."),
        ("UPDATE rounds SET version = NULL", "Round 1 is lost."),
        ("UPDATE models SET digest = (SELECT digest FROM models WHERE counter = 0)", "share version 1.1"),
    ],
)
def test_audit_detects_lost_rows_and_reused_versions(make_harness, statement, violation):
    harness, audit = make_harness(), Audit()
    harness.run_next_round()
    audit.check_coordinator(harness.directory, [1])
    assert not audit.violations

    with harness.store.transaction():
        harness.store.db.execute(statement)
    audit.check_coordinator(harness.directory, [1])

    assert any(violation in message for message in audit.violations)
