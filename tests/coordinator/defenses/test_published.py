import json
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import gaussian_kde

from pqd_coordinator.decisions import Submissions
from pqd_coordinator.defenses import PUBLISHED_NAMES, load_defense
from pqd_shared.errors import InputError
from pqd_shared.model.registry import Layer, Network
from support.machine import skip_unless

LAYERS = (
    Layer("hidden", (400,), slice(0, 400), 0),
    Layer("output", (17, 10), slice(400, 570), 0),
    Layer("bias", (17,), slice(570, 587), 0),
)
NETWORK = Network("small", "", LAYERS, b"")
seeds = st.integers(0, 2**32 - 1)


def build_submissions(updates, samples=None, **fields):
    updates = np.asarray(updates, np.float32)
    sites = tuple(f"s{index:02}" for index in range(len(updates)))
    samples = np.full(len(sites), 100) if samples is None else samples
    return Submissions(NETWORK, np.zeros(updates.shape[1], np.float32), sites, updates, samples, **fields)


def generate_noise(sites, seed=0):
    return np.random.default_rng(seed).standard_normal((sites, NETWORK.size), np.float32)


def generate_colluding_updates(sites, colluders, seed=0):
    """Return updates with a shared honest direction, of which the first `colluders` are one attack."""
    updates = generate_noise(sites, seed) + 0.4 * generate_noise(1, 99)
    updates[:colluders] = updates[colluders:].mean(axis=0) - 1.5 * np.abs(generate_noise(1, 98))
    return updates


def get_accused_indexes(decision):
    return sorted(
        int(site[1:]) for site, verdict in decision.verdicts.items() if verdict.standing == "accused"
    )


@pytest.fixture(scope="module")
def flower():
    skip_unless(find_spec("flwr"), "Flower is not installed: run `make test-peers`")
    from flwr.server.strategy import aggregate

    return aggregate


@pytest.mark.peers
@given(sites=st.integers(4, 40), seed=seeds, data=st.data())
def test_baselines_match_flower(flower, sites, seed, data):
    attackers = data.draw(st.integers(0, (sites - 3) // 2))
    submissions = build_submissions(
        generate_noise(sites, seed), np.random.default_rng(seed).integers(1, 1000, sites)
    )
    results = [
        ([update], int(count)) for update, count in zip(submissions.updates, submissions.samples, strict=True)
    ]
    expected = {
        "fedavg": flower.aggregate(results),
        "median": flower.aggregate_median(results),
        "trimmed-mean": flower.aggregate_trimmed_avg(results, (attackers + 0.01) / sites),
        "krum": flower.aggregate_krum(results, attackers, 0),
    }

    for name, (expected_update,) in expected.items():
        np.testing.assert_allclose(
            load_defense(name, attackers)(submissions).update, expected_update, atol=1e-5, err_msg=name
        )


@pytest.mark.parametrize("sites", [*range(1, 23), 300])
def test_median_matches_numpy(sites):
    updates = generate_noise(sites)

    assert np.array_equal(
        load_defense("median")(build_submissions(updates)).update, np.median(updates, axis=0)
    )


@pytest.mark.parametrize("name", PUBLISHED_NAMES)
@settings(max_examples=15)
@given(sites=st.integers(1, 14), colluding=st.floats(0, 0.5), absent=st.integers(0, 2), seed=seeds)
def test_defense_is_independent_of_site_order(name, sites, colluding, absent, seed):
    rng = np.random.default_rng(seed)
    updates = generate_colluding_updates(sites, int(colluding * sites), seed)
    submissions = build_submissions(updates, rng.integers(1, 1000, sites), absent=absent)
    order = rng.permutation(sites)
    names = tuple(submissions.sites[index] for index in order)
    shuffled = replace(
        submissions, sites=names, updates=submissions.updates[order], samples=submissions.samples[order]
    )

    decision, shuffled_decision = load_defense(name)(submissions), load_defense(name)(shuffled)

    assert decision.verdicts == shuffled_decision.verdicts
    np.testing.assert_allclose(decision.update, shuffled_decision.update, atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PUBLISHED_NAMES)
def test_identical_updates_pass_unchanged(name):
    for sites in 1, 2, 3, 10:
        for update in generate_noise(1)[0], np.zeros(NETWORK.size):
            decision = load_defense(name)(build_submissions([update] * sites))

            np.testing.assert_allclose(decision.update, update, atol=1e-5)
            assert get_accused_indexes(decision) == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PUBLISHED_NAMES)
def test_two_or_three_sites_give_a_bounded_update_and_a_clean_majority(name):
    for updates in (
        generate_noise(2),
        generate_noise(3),
        generate_noise(2)[[0, 0, 1]],
        generate_noise(3) * [[1], [1], [0]],
    ):
        decision = load_defense(name)(build_submissions(updates))

        assert np.all(np.abs(decision.update) <= np.abs(updates).max(axis=0) + 1e-5)
        assert len(decision.verdicts) == len(updates) > 2 * len(get_accused_indexes(decision))


@pytest.mark.parametrize(
    "name", ["flaegis", "flaegis-no-sax", "flaegis-no-fft", "signguard", "feddmc", "lomar"]
)
def test_filter_accuses_colluders(name):
    decision = load_defense(name)(build_submissions(generate_colluding_updates(20, 6)))

    assert get_accused_indexes(decision)[:6] == list(range(6))
    assert decision.verdicts["s00"].reason


def test_flaegis_accuses_no_site_of_a_single_cluster():
    assert (
        get_accused_indexes(load_defense("flaegis")(build_submissions(generate_colluding_updates(20, 0))))
        == []
    )


def test_signguard_drops_an_oversized_update():
    updates = generate_noise(10)
    updates[3] *= 10

    assert 3 in get_accused_indexes(load_defense("signguard")(build_submissions(updates)))


def test_feddmc_tolerates_one_outlier_round_from_a_trusted_site():
    defense, updates = load_defense("feddmc"), generate_colluding_updates(20, 6)
    memory = {}
    for _ in range(4):
        memory = json.loads(json.dumps(defense(build_submissions(updates[::-1], memory=memory)).memory))

    assert 0 in get_accused_indexes(defense(build_submissions(updates)))
    assert 0 not in get_accused_indexes(defense(build_submissions(updates, memory=memory)))


def test_fft_is_the_upper_median():
    updates = generate_noise(10)

    assert np.array_equal(load_defense("fft")(build_submissions(updates)).update, np.sort(updates, axis=0)[5])


def test_fft_mode_matches_scipy_kde_peak():
    updates = generate_colluding_updates(10, 4)[:, :200]

    modes = load_defense("fft-mode")(build_submissions(updates)).update

    for values, mode in zip(updates.T, modes, strict=True):
        density = gaussian_kde(values, 1.06 * 10**-0.2 * np.sqrt(0.9))  # Silverman, on the plain deviation.
        assert density(mode) >= 0.97 * density(values).max()


@pytest.mark.parametrize("name", ["median", "fft", "trimmed-mean", "flaegis", "flaegis-no-fft", "feddmc"])
def test_absent_sites_do_not_give_attackers_a_majority(name):
    updates = generate_noise(7)
    updates[:4] = 100 + generate_noise(1, 1)

    decision = load_defense(name)(build_submissions(updates, absent=3))

    assert np.abs(decision.update).max() < 10
    assert get_accused_indexes(decision) == []


def test_krum_selects_an_update_while_sites_are_absent():
    updates = generate_noise(7)

    assert load_defense("krum")(build_submissions(updates, absent=3)).update.tolist() in updates.tolist()


@pytest.mark.parametrize("name", PUBLISHED_NAMES)
def test_defense_runs_in_the_service_across_a_restart(make_harness, name):
    harness = make_harness(defense=name)
    start = harness.coordinator.model.weights
    first = harness.run_next_round()

    harness.stop_coordinator()
    harness.start_coordinator()
    second = harness.run_next_round()

    assert (second.round, set(second.verdicts)) == (2, set(harness.sites))
    assert 0 < np.linalg.norm(first.weights - start) < np.inf
    assert 0 < np.linalg.norm(second.weights - first.weights) < np.inf


def test_unknown_defense_error_lists_the_choices():
    with pytest.raises(InputError, match=r"'medain'.*median"):
        load_defense("medain")
