"""Long runs: memory over many rounds, memory and disk over days of signal, and a site's monthly traffic."""

import subprocess
from collections.abc import Sequence
from typing import Any

import numpy as np

from pqd_agent.federation.quota import DataQuota
from pqd_coordinator.rounds.state_machine import RoundConfig
from pqd_lab.bench.reliability import instrumented
from pqd_lab.bench.reliability.measurement import Measurement
from pqd_lab.storage.site import get_captures_size_mb
from pqd_lab.testing.harness import FederationHarness
from pqd_lab.testing.process_group import Process, ProcessGroup
from pqd_lab.testing.service_processes import (
    build_pipe_options,
    get_children_memory_mb,
    get_directory_size_mb,
    get_memory_mb,
    write_small_dataset,
)
from pqd_shared.protocol.frames import OutgoingMessage
from pqd_shared.synthesis.stream.disturbances import Disturbance
from pqd_shared.synthesis.stream.simulator import VoltageSimulator

_SITE = "mg1"
_SUPPLY = VoltageSimulator(rate_hz=3200, phases=1, drift_hz=0)  # With no drift, the loop has no phase jump.
_LOOP_S = 600  # The length of the signal that is replayed.
_SAG_INTERVAL_S = 30
_CAPTURE_BUDGET_MB = 2
_MAX_MONTHLY_MB = 50
_MAX_MEMORY_RATIO = 1.1  # Of the highest resident size to the first after the warm-up.
_WARM_UP_FRACTION = 0.1  # Of a run, in which caches and pools fill.


def measure_rounds(group: ProcessGroup, rounds: int, defense: str) -> Measurement:
    coordinator = group.start_coordinator("--rounds", 10**6, "--defense", defense)
    agent = _start_agent(group)
    coordinator_mb, agent_mb, published_count = [], [], 0
    for _ in range(rounds):
        published_count += coordinator.read_line("round")["published"]
        coordinator_mb.append(get_memory_mb(coordinator) + get_children_memory_mb(coordinator))
        agent_mb.append(get_memory_mb(agent))
    memory = {"coordinator": _summarize_memory(coordinator_mb), "agent": _summarize_memory(agent_mb)}
    disk_mb = get_directory_size_mb(group.home / "sites" / _SITE)
    return Measurement(
        "rounds",
        {"rounds": rounds, "published": published_count, **memory, "agent_disk_mb": disk_mb},
        "{rounds:,} rounds, {published:,} published. The coordinator used {coordinator[first_mb]:.1f} to "
        "{coordinator[highest_mb]:.1f} MB; the agent {agent[first_mb]:.1f} to {agent[highest_mb]:.1f} MB, "
        "with {agent_disk_mb:.1f} MB on disk.",
        {f"The {name}'s memory grew.": _has_grown(summary) for name, summary in memory.items()},
    )


def measure_signal(group: ProcessGroup, hours: float) -> Measurement:
    """Pipe `hours` of signal into a real agent as fast as it reads, after its coordinator has exited."""
    coordinator = group.start_coordinator("--rounds", 1, "--defense", "median")
    options = "--capture-mb", _CAPTURE_BUDGET_MB, "--stall-seconds", 3600, "--share-events"
    agent = _start_agent(group, *build_pipe_options(_SUPPLY), *options, stdin=subprocess.PIPE)
    coordinator.wait_for_exit()
    starts_s = np.arange(_SAG_INTERVAL_S / 2, min(_LOOP_S, hours * 3600), _SAG_INTERVAL_S).tolist()
    sags = [Disturbance("sag", start_s, 0.2, 0.6) for start_s in starts_s]
    loop = _SUPPLY.generate_samples(len(sags) * _SAG_INTERVAL_S, sags).astype("<f4").tobytes()
    directory, agent_mb, captures_mb, disk_mb = group.home / "sites" / _SITE, [], 0.0, 0.0
    assert agent.popen.stdin
    with agent.popen.stdin as pipe:
        for _ in range(loop_count := max(round(hours * 3600 / _LOOP_S), 1)):
            pipe.write(loop)
            agent_mb.append(get_memory_mb(agent))
            captures_mb = max(captures_mb, get_captures_size_mb(directory))
            disk_mb = max(disk_mb, get_directory_size_mb(directory))
    agent.wait_for_exit()
    events = [line for line in agent.iter_lines("event") if not line["open"]]
    sag_lines = [line for line in events if (line["kind"], line["label"]) == ("sag", "Sag")]
    correct_count = sum(abs(line["magnitude_pu"] - 0.6) < 0.02 for line in sag_lines)
    sag_count, memory = loop_count * len(sags), _summarize_memory(agent_mb)
    return Measurement(
        "signal",
        {"hours": hours, "sags": sag_count, "sags_reported": correct_count}
        | {"other_events": len(events) - correct_count, "agent": memory}
        | {"budget_mb": _CAPTURE_BUDGET_MB, "captures_mb": captures_mb, "disk_mb": disk_mb},
        "{hours:g} hours with no coordinator: {sags_reported:,} of {sags:,} sags measured and classified, "
        "and {other_events} other events. The agent used {agent[first_mb]:.1f} to {agent[highest_mb]:.1f} "
        "MB. Waveforms took at most {captures_mb:.2f} MB of a budget of {budget_mb:g}, and the site's "
        "directory {disk_mb:.1f} MB.",
        {
            "The events do not match the signal.": not sag_count == correct_count == len(events),
            "The agent's memory grew.": _has_grown(memory),
            "Waveforms exceeded their budget.": captures_mb > _CAPTURE_BUDGET_MB,
        },
    )


def measure_data(group: ProcessGroup, days: float) -> Measurement:
    """Count a site's traffic with its `DataQuota`, which adds MQTT, TLS and TCP. No new labels arrive."""
    quota = DataQuota(np.inf, {})

    def count_message(message: OutgoingMessage) -> bool:
        if message.topic.endswith(f"/{_SITE}"):
            quota.count_message(message.topic, message.payload)
        return True

    with FederationHarness(group.directory / "harness", (_SITE, "mg2", "mg3"), RoundConfig()) as harness:
        harness.message_filter = count_message
        harness.run_until(lambda: harness.coordinator.state == "idle" and not harness.message_queue)
        training_bytes = quota.used_bytes
        harness.run(days * 86_400, step_s=60)
    quota.count_keepalives(days * 86_400)
    for _ in range(round(days)):  # Mobile networks drop a connection about daily.
        quota.count_connection()
    idle_mb = (quota.used_bytes - training_bytes) / 1e6
    return Measurement(
        "data",
        {"days": days, "converging_mb": training_bytes / 1e6, "converged_mb": idle_mb},
        "A site used {converging_mb:.1f} MB until the federation idled, and {converged_mb:.1f} MB in the "
        "{days:g} days after.",
        {f"An idle site uses over {_MAX_MONTHLY_MB} MB a month.": idle_mb * 31 / days > _MAX_MONTHLY_MB},
    )


def _start_agent(group: ProcessGroup, *options: object, **popen_options: Any) -> Process:
    defaults = "--site", _SITE, "--data", write_small_dataset(group), "--monthly-mb", 10**6, "--json"
    command = instrumented.build_command("pqd_agent", training_s=0)
    return group.start(_SITE, *command, "start", *defaults, *options, **popen_options)


def _summarize_memory(samples_mb: Sequence[float]) -> dict[str, float]:
    steady_mb = samples_mb[int(len(samples_mb) * _WARM_UP_FRACTION) :]
    return {"first_mb": steady_mb[0], "highest_mb": max(steady_mb)}


def _has_grown(summary: dict[str, float]) -> bool:
    return summary["highest_mb"] > _MAX_MEMORY_RATIO * summary["first_mb"]
