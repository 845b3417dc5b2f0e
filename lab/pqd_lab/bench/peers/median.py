"""The coordinate-wise median of the default network's updates, against Flower's."""

from collections.abc import Iterator, Sequence

import numpy as np
from flwr.server.strategy.aggregate import aggregate_median

from pqd_coordinator.decisions import Submissions
from pqd_coordinator.defenses.median import compute_median
from pqd_lab.bench.peers.comparison import Comparison
from pqd_lab.bench.timing import time_interleaved
from pqd_shared.arrays import Vector
from pqd_shared.errors import PqdError
from pqd_shared.model.registry import DEFAULT_NETWORK, load_network


def compare(repeats: int, sizes: Sequence[int] = (10, 100, 1000)) -> Iterator[Comparison]:
    return (_compare_medians(repeats, sites) for sites in sizes)


def _compare_medians(repeats: int, sites: int) -> Comparison:
    """Both sides start from one array for each site, as updates arrive, and so both pay to stack them."""
    network, rng = load_network(DEFAULT_NETWORK), np.random.default_rng(0)
    updates = [rng.standard_normal(network.size, np.float32) for _ in range(sites)]
    by_layer = [([update[layer.span] for layer in network.layers], 1) for update in updates]
    names, samples = tuple(map(str, range(sites))), np.ones(sites, np.int64)

    def run_median() -> Vector:
        return compute_median(Submissions(network, updates[0], names, np.stack(updates), samples))

    if not np.array_equal(run_median(), np.concatenate(aggregate_median(by_layer))):
        raise PqdError(f"The two medians of {sites} updates differ, so they are not timed.")
    product, baseline, floor = time_interleaved(
        repeats,
        1e-3,
        ("median", run_median),
        ("Flower's aggregate_median", lambda: aggregate_median(by_layer)),
        ("stacking the updates", lambda: np.stack(updates)),
    )
    return Comparison(f"The median of {sites:,} sites", "ms", product, baseline, 3, floor)
