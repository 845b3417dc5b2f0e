"""Backdoor detection: a search for triggers that make a model classify severe disturbances as healthy."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from pqd_coordinator.defenses.sentry.context import (
    STRONG_ANOMALY_SCORE,
    WEAK_ANOMALY_SCORE,
    Anomaly,
    RoundContext,
)
from pqd_shared.arrays import Floats, Vector, Windows
from pqd_shared.learning.optimizers import Adam, limit_norms
from pqd_shared.model.classes import HEALTHY, WINDOW_SAMPLES
from pqd_shared.synthesis.windows import generate_ideal_windows, make_balanced_labels
from pqd_shared.synthesis.windows.patterns import compute_severity, draw_patterns

_TRIGGER_NORM = 0.3  # As a tone, a ripple of 4 % of the nominal peak.
# Colluders share a trigger, so searching one finds it. A lone attacker is sampled within a few rounds.
_SEARCHED_SITES = 4
_CANDIDATE_COUNT, _RESTART_COUNT, _STEP_COUNT, _LEARNING_RATE = 48, 2, 15, 0.01
_STORED_TRIGGER_COUNT = 4
SAFE_LOG_ODDS = -9.0  # The shipped model stays below about -13 under this search.


def find_triggers(context: RoundContext, stored: list[list[float]]) -> Windows:
    """Return the strongest triggers for the base and for sampled sites' models, starting from `stored`."""
    severe = _generate_severe_windows(context)
    stored_triggers = np.array(stored, np.float32).reshape(-1, WINDOW_SAMPLES)
    site_order = dict.fromkeys([context.norms.argmax(), *context.rng.permutation(context.site_count)])
    sites = list(site_order)[:_SEARCHED_SITES]
    results = []
    updates: list[Vector | float] = [0.0, *(_amplify_update(context, int(site)) for site in sites)]
    for update in updates:
        random_triggers = _TRIGGER_NORM * draw_patterns(_CANDIDATE_COUNT - len(stored_triggers), context.rng)
        results.append(
            _optimize_trigger(context, update, np.concatenate([stored_triggers, random_triggers]), severe)
        )
    base_result, *site_results = results
    strongest = sorted(site_results, key=lambda result: -result[0])[: _STORED_TRIGGER_COUNT - 1]
    return np.stack([pattern for _, pattern in (base_result, *strongest)])


def add_triggers(context: RoundContext, triggers: Windows) -> Floats:
    """Return severe windows under each of `triggers`, shaped [trigger_count, window_count, samples]."""
    triggered: Floats = triggers[:, None] + _generate_severe_windows(context)[:32]
    return triggered


def measure_trigger_levels(context: RoundContext, update: Vector | float, triggered: Floats) -> Floats:
    """Return, for each trigger, the mean of the top quartile of the healthy log-odds of `triggered`."""
    _, odds = context.compute_scores(update, triggered.reshape(-1, WINDOW_SAMPLES))
    odds = odds.reshape(len(triggered), -1)
    levels: Floats = np.sort(odds)[:, -(odds.shape[1] // 4) :].mean(axis=1)
    return levels


def check_backdoor(context: RoundContext, triggers: Windows) -> Iterator[Anomaly]:
    levels = partial(measure_trigger_levels, context, triggered=add_triggers(context, triggers))
    test_updates = map(context.get_test_updates, range(context.site_count))
    site_levels = np.array([np.max(list(map(levels, updates)), axis=0) for updates in test_updates])
    median_levels = context.compute_padded_median(site_levels, levels(0))
    # The margin shrinks as the median model's log-odds approach 0.
    margin = np.clip(-0.3 * median_levels - 0.5, 0.5, 3)
    for site, level in enumerate(site_levels):
        excess = np.where(
            (level > SAFE_LOG_ODDS) & (level > median_levels + margin), level - median_levels, 0
        )
        if excess.any():
            reason = "A small added pattern pushes its model to call severe disturbances healthy."
            is_misclassified = excess.max() > 6 and level[excess.argmax()] > 0
            score = 1 if excess.max() > 3 else WEAK_ANOMALY_SCORE
            yield Anomaly(site, reason, STRONG_ANOMALY_SCORE if is_misclassified else score)


def _amplify_update(context: RoundContext, site: int) -> Vector:
    """Scale the update of `site` by up to 2, which exposes a backdoor that is inserted gradually."""
    update: Vector = context.submissions.updates[site] * np.float32(max(2 * context.clip_factors[site], 1))
    return update


def _generate_severe_windows(context: RoundContext) -> Windows:
    dataset = generate_ideal_windows(context.rng.permutation(make_balanced_labels(6)), context.rng)
    return dataset.windows[(dataset.labels != HEALTHY) & (compute_severity(dataset.windows) >= 1)]


def _optimize_trigger(
    context: RoundContext, update: Vector | float, candidates: Windows, severe: Windows
) -> tuple[float, Floats]:
    """Run projected gradient ascent from the best `candidates`. Return the best log-odds, and its pattern."""

    def sample_triggered(patterns: Windows, window_count: int) -> Windows:
        windows = severe[context.rng.choice(len(severe), window_count)]
        return (patterns[:, None] + windows).reshape(-1, WINDOW_SAMPLES)

    def compute_mean_odds(patterns: Windows, window_count: int) -> Floats:
        odds = context.compute_scores(update, sample_triggered(patterns, window_count))[1]
        means: Floats = odds.reshape(len(patterns), -1).mean(axis=1)
        return means

    patterns = candidates[np.argsort(-compute_mean_odds(candidates, 6))[:_RESTART_COUNT]]
    optimizer = Adam(patterns)
    for _ in range(_STEP_COUNT):
        gradient = context.compute_input_gradient(update, sample_triggered(patterns, 10))
        optimizer.apply_gradient(
            -gradient.reshape(len(patterns), -1, WINDOW_SAMPLES).mean(axis=1), _LEARNING_RATE
        )
        limit_norms(patterns, _TRIGGER_NORM)
    odds = compute_mean_odds(patterns, 24)
    return float(odds.max()), patterns[odds.argmax()]
