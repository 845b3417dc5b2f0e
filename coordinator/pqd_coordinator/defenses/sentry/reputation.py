"""Verdicts from anomalies. A site's suspicion score accumulates over rounds, and decays exponentially."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pqd_coordinator.decisions import Verdict
from pqd_coordinator.defenses.sentry.context import Anomaly

_SCORE_DECAY = (
    0.8  # Applied only in rounds with an update from the site, so absence does not lower its score.
)
_LEFT_OUT_SCORE, _ACCUSED_SCORE, _MIN_STORED_SCORE = 1.0, 1.5, 0.05

Suspects = Mapping[str, Mapping[str, Any]]  # By site: its `suspicion`, and the latest `reason` for it.


def update_scores(
    sites: Sequence[str], anomalies: Iterable[Anomaly], previous_suspects: Suspects
) -> tuple[dict[str, Verdict], Suspects]:
    """Return the verdicts and the new scores. Only a site's first highest-scoring anomaly counts."""
    by_score = sorted(anomalies, key=lambda anomaly: -anomaly.score)
    worst = {sites[anomaly.site]: anomaly for anomaly in reversed(by_score)}
    verdicts, suspects = {}, dict(previous_suspects)
    for site in sites:
        previous, anomaly = suspects.pop(site, {"suspicion": 0, "reason": ""}), worst.get(site)
        suspicion = _SCORE_DECAY * previous["suspicion"] + (anomaly.score if anomaly else 0)
        reason = anomaly.reason if anomaly else previous["reason"]
        message = reason if anomaly else f"It is still under suspicion from an earlier round. {reason}"
        if suspicion >= _ACCUSED_SCORE:
            verdicts[site] = Verdict("accused", message)
        elif anomaly or suspicion >= _LEFT_OUT_SCORE:
            verdicts[site] = Verdict("left_out", message)
        else:
            verdicts[site] = Verdict("used")
        if suspicion > _MIN_STORED_SCORE:
            suspects[site] = {"suspicion": round(suspicion, 4), "reason": reason}
    return verdicts, suspects
