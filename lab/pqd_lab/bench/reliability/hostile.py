"""A real coordinator under floods from three enrolled sites and an unauthenticated sender."""

import time
from collections.abc import Callable, Iterable
from contextlib import closing

from pqd_lab.bench.reliability.measurement import Measurement
from pqd_lab.bench.reliability.scale import start_coordinator_with_pool
from pqd_lab.testing.hostile import build_heartbeats, build_update_chunks, generate_junk_messages
from pqd_lab.testing.process_group import ProcessGroup
from pqd_lab.testing.service_processes import get_memory_mb
from pqd_shared.limits import INBOX_BYTES_PER_SENDER
from pqd_shared.protocol.frames import OutgoingMessage

_HONEST_SITE_COUNT = 6
_BASELINE_ROUNDS = 3
_MESSAGES_PER_S = 200  # From each attacker. An honest site sends about ten in a round.
_AGGREGATION_S = 2.0  # The time that a round may take beyond its deadline.


def run_abuse_test(group: ProcessGroup, rounds: int, deadline_s: float) -> Measurement:
    honest = {f"honest{index}" for index in range(_HONEST_SITE_COUNT)}
    options = "--min-sites", len(honest), "--deadline", deadline_s, "--defense", "median"
    coordinator, pool = start_coordinator_with_pool(group, *options)
    with closing(pool):
        for name in honest:
            pool.add_site(name)
        hostile = [pool.add_site(name) for name in ("flooding", "truncating", "duplicating", "silent")]
        flooding, truncating, duplicating, silent = hostile
        pool.run_until(lambda: len(coordinator.list_lines("round")) >= _BASELINE_ROUNDS, 120)
        baseline_mb, first_round = get_memory_mb(coordinator, peak=True), len(coordinator.list_lines("round"))
        flooding.train = truncating.train = silent.train = lambda _: None
        junk = generate_junk_messages(silent.invite.federation, min(honest))
        floods: list[Callable[[], Iterable[OutgoingMessage]]] = [
            lambda: build_heartbeats(flooding),
            lambda: build_update_chunks(truncating, 0.5),
            lambda: build_update_chunks(duplicating),
            lambda: [next(junk)],
        ]
        sent_counts, sent_bytes, start_s = [0] * len(floods), 0, time.monotonic()

        def send_floods() -> bool:
            """Send the messages that are due. Return True once `rounds` rounds have closed."""
            nonlocal sent_bytes
            for index, (site, flood) in enumerate(zip(hostile, floods, strict=True)):
                for _ in range(10):
                    is_due = sent_counts[index] < (time.monotonic() - start_s) * _MESSAGES_PER_S
                    for message in flood() if is_due else ():
                        site.send(message)
                        sent_counts[index] += 1
                        sent_bytes += len(message.payload)
            return len(coordinator.list_lines("round")) >= first_round + rounds

        pool.run_until(send_floods, 5 * rounds * deadline_s)
    lines, peak_mb = coordinator.list_lines("round")[first_round:], get_memory_mb(coordinator, peak=True)
    longest_s = max(line["seconds"] for line in lines)
    max_growth_mb = (len(floods) + 1) * INBOX_BYTES_PER_SENDER / 1e6 + 0.05 * baseline_mb
    return Measurement(
        "hostile",
        {"rounds": len(lines), "messages": sum(sent_counts), "megabytes": sent_bytes / 1e6}
        | {"calm_mb": baseline_mb, "peak_mb": peak_mb}
        | {"longest_round_s": longest_s, "deadline_s": deadline_s},
        "{rounds} rounds under {messages:,} hostile messages ({megabytes:,.0f} MB): the longest took "
        "{longest_round_s:.1f} s, with a deadline of {deadline_s:g} s. The coordinator's peak memory went "
        "from {calm_mb:.0f} MB to {peak_mb:.0f} MB.",
        {
            "A round exceeded its deadline.": longest_s > deadline_s + _AGGREGATION_S,
            "The coordinator's memory grew.": peak_mb > baseline_mb + max_growth_mb,
            "An honest site's update was not used.": any(honest - set(line["used"]) for line in lines),
        },
    )
