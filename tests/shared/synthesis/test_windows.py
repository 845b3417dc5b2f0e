import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pqd_shared.limits import MAX_WINDOW_PU
from pqd_shared.model.classes import CLASSES, HEALTHY
from pqd_shared.synthesis.windows import (
    add_disturbances,
    add_noise,
    generate_ideal_windows,
    generate_realistic,
    generate_windows,
    make_balanced_labels,
)
from pqd_shared.synthesis.windows.patterns import compute_residuals, compute_severity, draw_patterns
from pqd_shared.synthesis.windows.sampler import ANGLE


def generate_ideal(name, count=300):
    return generate_ideal_windows(np.full(count, CLASSES.index(name)), np.random.default_rng(0)).windows


def compute_rms_pu(windows):
    return np.sqrt(2 * np.mean(windows**2, axis=1))


def compute_spectra(windows):
    return np.abs(np.fft.rfft(windows)) / 50


@given(st.lists(st.integers(0, 16), max_size=40), st.integers(0, 2**32))
def test_windows_are_bounded_and_deterministic_for_any_labels(labels, seed):
    first, second = (generate_windows(np.array(labels, int), np.random.default_rng(seed)) for _ in range(2))

    assert first.windows.shape == (len(labels), 100)
    assert first.windows.dtype == np.float32
    assert (np.abs(first.windows) < MAX_WINDOW_PU).all()
    np.testing.assert_array_equal(first.windows, second.windows)


def test_ideal_healthy_windows_are_nominal_sines_at_any_phase():
    windows = generate_ideal("Pure_Sinusoidal")

    assert compute_severity(windows).max() < 1e-4
    assert np.histogram(np.angle(np.fft.rfft(windows)[:, 1]), 8, (-np.pi, np.pi))[0].min() > 20


def test_every_disturbed_window_differs_from_a_sine():
    data = generate_ideal_windows(make_balanced_labels(300), np.random.default_rng(1))

    assert np.mean(compute_severity(data.windows[data.labels != HEALTHY]) > 1e-3) > 0.998


def test_sags_and_interruptions_lower_the_voltage_and_swells_raise_it():
    assert compute_rms_pu(generate_ideal("Sag")).max() <= 1.0001
    assert (
        np.median(compute_rms_pu(generate_ideal("Interruption")))
        < np.median(compute_rms_pu(generate_ideal("Sag")))
        < 0.9
    )
    assert compute_rms_pu(generate_ideal("Swell")).min() >= 0.9999


def test_ideal_harmonics_are_the_third_fifth_and_seventh_at_5_to_15_percent():
    spectra = compute_spectra(generate_ideal("Harmonics"))

    assert 0.0499 < spectra[:, [3, 5, 7]].min() < spectra[:, [3, 5, 7]].max() < 0.1501
    assert np.delete(spectra, [1, 3, 5, 7], axis=1).max() < 1e-4


def test_healthy_windows_are_under_the_en_50160_thd_limit():
    spectra = compute_spectra(generate_windows(np.full(3000, HEALTHY), np.random.default_rng(2)).windows)

    thd = np.linalg.norm(spectra[:, 2:26], axis=1) / spectra[:, 1]
    assert 0.05 < thd.max() < 0.08


def add_to_sine(class_name, count=1000):
    sine = np.sin(ANGLE)[None]
    return add_disturbances(sine, np.full(count, CLASSES.index(class_name)), np.random.default_rng(0)).windows


def test_realistic_harmonics_can_be_dominated_by_any_order():
    labels = np.full(5000, CLASSES.index("Harmonics"))

    spectra = compute_spectra(generate_realistic(labels, np.random.default_rng(0)).windows)

    assert set(spectra[:, 2:].argmax(axis=1) + 2) == set(range(2, 26))


def test_realistic_harmonics_include_flat_topped_and_peaked_waves():
    windows = add_to_sine("Harmonics")

    crest_factors = np.abs(windows).max(axis=1) / np.sqrt(np.mean(windows**2, axis=1))
    assert np.mean(crest_factors < 1.33) > 0.02
    assert np.mean(crest_factors > 1.6) > 0.02


def test_realistic_sags_jump_in_phase_in_both_directions():
    windows = add_to_sine("Sag")

    whole_cycle_sags = windows[np.abs(compute_residuals(windows)).max(axis=1) < 1e-3]
    jumps_deg = np.degrees(np.angle(1j * np.fft.rfft(whole_cycle_sags)[:, 1]))
    assert -61 < jumps_deg.min() < -30 < 30 < jumps_deg.max() < 61


def test_distortion_during_a_swell_leaves_the_rest_of_the_window_clean():
    def count_clean_samples(class_name):
        return np.median((np.abs(add_to_sine(class_name) - np.sin(ANGLE)) < 1e-5).sum(axis=1))

    assert count_clean_samples("Swell_with_Harmonics") > 30
    assert count_clean_samples("Harmonics_with_Swell") == 0


def test_realistic_impulses_have_either_polarity():
    areas = (add_to_sine("Transient") - np.sin(ANGLE)).sum(axis=1)

    assert np.mean(areas > 0) == pytest.approx(0.5, abs=0.06)


def test_realistic_notches_mostly_have_six_pulse_harmonics():
    spectra = compute_spectra(add_to_sine("Notch") - np.sin(ANGLE))[:, :20] ** 2

    characteristic_fraction = spectra[:, [1, 5, 7, 11, 13, 17, 19]].sum(axis=1) / spectra.sum(axis=1)
    assert np.median(characteristic_fraction) > 0.95


def test_noise_has_the_stated_power():
    noise = add_noise(np.zeros((500, 100), np.float32), 30, np.random.default_rng(0))

    assert 10 * np.log10(0.5 / noise.var()) == pytest.approx(30, abs=0.1)


def test_disturbances_preserve_the_distortion_of_the_base_waveform():
    supply = (np.sin(ANGLE) + 0.04 * np.sin(41 * ANGLE))[None]

    data = add_disturbances(supply, np.full(50, CLASSES.index("Notch")), np.random.default_rng(0))

    assert np.median(compute_spectra(data.windows)[:, 41]) == pytest.approx(0.04, abs=0.005)


def test_severity_is_the_distance_from_the_nearest_nominal_sine():
    windows = np.stack([0.9 * np.sin(ANGLE + 1), np.sin(ANGLE) + 0.1 * np.sin(5 * ANGLE)])

    np.testing.assert_allclose(compute_severity(windows), 0.1 * np.sqrt(50), rtol=1e-4)
    np.testing.assert_allclose(compute_residuals(windows)[1], 0.1 * np.sin(5 * ANGLE), atol=1e-5)


def test_patterns_have_unit_norm():
    np.testing.assert_allclose(
        np.linalg.norm(draw_patterns(500, np.random.default_rng(0)), axis=1), 1, rtol=1e-4
    )
