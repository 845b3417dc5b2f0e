"""Detection of updates that raise the loss on generated windows."""

from collections.abc import Iterator

import numpy as np

from pqd_coordinator.defenses.sentry.context import STRONG_ANOMALY_SCORE, Anomaly, RoundContext
from pqd_shared.arrays import Dataset, Vector
from pqd_shared.synthesis.windows import generate_ideal_windows, generate_windows, make_balanced_labels

_WINDOWS_PER_CLASS = 15
_LOSS_CAP = 5.0  # Per window, so that a few outliers cannot dominate the mean.


def check_validation_loss(context: RoundContext) -> Iterator[Anomaly]:
    labels = make_balanced_labels(_WINDOWS_PER_CLASS)
    dataset = Dataset.join(
        [generate(labels, context.rng) for generate in (generate_windows, generate_ideal_windows)]
    )

    def score(update: Vector | float) -> tuple[float, float]:
        log_probabilities, _ = context.compute_scores(context.merge_scale * update, dataset.windows)
        losses = np.fmin(-log_probabilities[np.arange(len(dataset)), dataset.labels], _LOSS_CAP)  # Caps NaN.
        return float(losses.mean()), float(np.mean(log_probabilities.argmax(axis=1) != dataset.labels))

    scores = np.array([max(map(score, context.get_test_updates(site))) for site in range(context.site_count)])
    median_loss, median_error_rate = context.compute_padded_median(scores, np.array(score(0)))
    for site, (loss, error_rate) in enumerate(scores):
        if loss > 2 * median_loss + 0.1:
            reason = f"Its model gets {error_rate:.0%} of known waveforms wrong; "
            reason += f"most sites' get {median_error_rate:.0%}."
            yield Anomaly(site, reason, STRONG_ANOMALY_SCORE if loss > 3 * median_loss + 0.3 else 1)
