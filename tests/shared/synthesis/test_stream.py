from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from pqd_shared.synthesis.stream.disturbances import BRIEF_SCENARIOS, Disturbance, iter_demo_disturbances
from pqd_shared.synthesis.stream.simulator import VoltageSimulator


def compute_cycle_rms_pu(volts):
    return np.sqrt(np.square(volts.reshape(-1, 128, 3), dtype=float).mean(axis=1)) / 230


def test_samples_depend_on_the_seed_and_not_on_the_block_size():
    supply = VoltageSimulator(seed=4)
    blocks = islice(supply.iter_blocks(100, iter_demo_disturbances(supply.seed)), 256)

    assert np.array_equal(
        np.concatenate(list(blocks)), supply.generate_samples(4, iter_demo_disturbances(supply.seed))
    )
    assert not np.array_equal(supply.generate_samples(1), replace(supply, seed=5).generate_samples(1))


def test_level_drifts_over_exactly_its_range():
    rms = compute_cycle_rms_pu(
        VoltageSimulator(level_pu=(0.92, 1.08), drift_hz=0, load_step_pu=0.02).generate_samples(600)
    )

    assert (rms.min(), rms.max()) == pytest.approx((0.92, 1.08), abs=0.003)
    assert np.abs(np.diff(rms, axis=0)).max() == pytest.approx(0.02, abs=0.003)


def test_thd_and_snr_match_the_parameters():
    supply = VoltageSimulator(level_pu=(1, 1), drift_hz=0, thd=(0.04, 0.04), snr_db=40)
    spectrum = np.abs(np.fft.rfft(supply.generate_samples(1)[:, 0]))

    harmonics = np.linalg.norm(spectrum[100::50])
    noise = np.linalg.norm(np.delete(spectrum, np.s_[::50]))

    assert (harmonics / spectrum[50], noise / spectrum[50]) == pytest.approx((0.04, 0.01), rel=0.05)


def test_sag_has_its_specified_time_phase_and_magnitude():
    sag = Disturbance("sag", 0.4, 0.2, 0.3, phases=(1,))

    rms = compute_cycle_rms_pu(VoltageSimulator(drift_hz=0).generate_samples(1, [sag]))

    assert np.argwhere(rms < 0.9).tolist() == [[cycle, 1] for cycle in range(20, 30)]
    assert rms.min() == pytest.approx(0.3, abs=0.002)


def test_demo_includes_every_class():
    labels = {disturbance.label for disturbance in islice(iter_demo_disturbances(0), 30)}

    assert labels >= set(BRIEF_SCENARIOS) - {"frequency"}
