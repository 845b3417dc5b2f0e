"""One round of a large fleet, against a real coordinator and broker."""

import resource
from contextlib import closing

from pqd_lab.bench.reliability.client_pool import SimulatedClientPool
from pqd_lab.bench.reliability.measurement import Measurement
from pqd_lab.testing.process_group import Process, ProcessGroup
from pqd_lab.testing.service_processes import Broker, count_updates, get_cpu_time_s, get_memory_mb
from pqd_shared.protocol.invites import LOCAL_INVITE, Invite
from pqd_shared.storage.paths import COORDINATOR

_DEADLINE_S = 600
_MAX_MEMORY_MB = 2000


def start_coordinator_with_pool(group: ProcessGroup, *options: object) -> tuple[Process, SimulatedClientPool]:
    """Return a coordinator that never idles, and an empty client pool that holds its local invite."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # The broker inherits it.
    coordinator = group.start_coordinator("--broker", Broker(group).url, "--rounds", 10**6, *options)
    coordinator.read_line("listening")
    return coordinator, SimulatedClientPool(Invite.read(group.home / COORDINATOR / LOCAL_INVITE))


def measure_round(group: ProcessGroup, site_count: int, defense: str) -> Measurement:
    """Measure round 2, which includes sending every site the model that round 1 published."""
    options = "--min-sites", site_count, "--deadline", _DEADLINE_S, "--defense", defense
    coordinator, pool = start_coordinator_with_pool(group, *options)
    with closing(pool):
        for index in range(site_count):
            pool.add_site(f"site{index}")
        pool.run_until(lambda: coordinator.list_lines("round"), _DEADLINE_S)
        start_cpu_s = get_cpu_time_s(coordinator)
        pool.run_until(lambda: coordinator.list_lines("round")[1:], _DEADLINE_S)
        cpu_s, line = get_cpu_time_s(coordinator) - start_cpu_s, coordinator.list_lines("round")[1]
    update_count, peak_mb = count_updates(line), get_memory_mb(coordinator, peak=True)
    return Measurement(
        "scale",
        {"sites": site_count, "answered": update_count, "seconds": line["seconds"]}
        | {"coordinator_processor_s": cpu_s, "coordinator_peak_mb": peak_mb},
        "{answered:,} of {sites:,} sites sent an update in a round of {seconds:.1f} s. The coordinator used "
        "{coordinator_processor_s:.1f} s of CPU time, and {coordinator_peak_mb:.0f} MB.",
        {
            "Some sites sent no update.": update_count < site_count,
            f"The coordinator used over {_MAX_MEMORY_MB:,} MB.": peak_mb > _MAX_MEMORY_MB,
        },
    )
