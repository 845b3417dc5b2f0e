"""Aggregation of a closed round: the defense merges the updates, then the candidate model is validated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pqd_coordinator.aggregation import validation
from pqd_coordinator.aggregation.validation import ValidationMetrics
from pqd_coordinator.decisions import Defense, Memory, Submissions, Verdict
from pqd_coordinator.rounds.round import Round
from pqd_shared.arrays import Vector
from pqd_shared.model.registry import Network


@dataclass(frozen=True)
class AggregatorState:
    """The state that is carried between rounds: the defense's, and the best model's validation metrics."""

    memory: Memory = field(default_factory=dict)
    best: ValidationMetrics | None = None


@dataclass(frozen=True)
class RoundResult:
    round: int
    verdicts: Mapping[str, Verdict]
    weights: Vector | None  # None if validation rejected the candidate.
    refusal: str | None
    metrics: ValidationMetrics | None
    aggregator_state: AggregatorState

    def to_json(self, duration_s: float) -> dict[str, object]:
        """Return the fields of the `round` line of `serve --json`."""
        standings: dict[str, list[str]] = {"used": [], "left_out": [], "accused": []}
        for site, verdict in sorted(self.verdicts.items()):
            standings[verdict.standing].append(site)
        return {
            "round": self.round,
            **standings,
            "published": self.weights is not None,
            "seconds": round(duration_s, 3),
            "reasons": {site: verdict.reason for site, verdict in self.verdicts.items() if verdict.reason},
            "refusal": self.refusal,
        }

    def get_exclusion_reasons(self) -> dict[str, str]:
        """Return, for each site whose update is not in a published model, the reason."""
        reasons = {
            site: verdict.reason or "The defense gave no reason."
            for site, verdict in self.verdicts.items()
            if verdict.standing != "used"
        }
        if self.refusal:
            refusal = f"The round's model was not published, because {self.refusal}."
            return dict.fromkeys(self.verdicts, refusal) | reasons
        return reasons

    def format_summary(self, duration_s: float) -> str:
        excluded = [
            f"\n  {site} {verdict.standing.replace('_', ' ')}: {verdict.reason}"
            for site, verdict in sorted(self.verdicts.items())
            if verdict.standing != "used"
        ]
        result = f"not published, because {self.refusal}" if self.refusal else "published"
        used = f"{len(self.verdicts) - len(excluded)} of {len(self.verdicts)} updates used"
        return f"Round {self.round}: {used}, {result} ({duration_s:.1f} s)" + "".join(excluded)


@dataclass(frozen=True)
class RoundAggregator:
    network: Network
    defense: Defense
    gated: bool = True  # Whether a candidate must pass validation.

    def __call__(self, closed_round: Round, base: Vector, state: AggregatorState, seed: int) -> RoundResult:
        sites = tuple(sorted(closed_round.updates))
        submissions = Submissions(
            network=self.network,
            base=base,
            sites=sites,
            updates=np.stack([closed_round.updates[site].update for site in sites]),
            samples=np.array([closed_round.updates[site].samples for site in sites]),
            absent=len(closed_round.participants) - len(sites),
            seed=seed,
            memory=state.memory,
        )
        decision = self.defense(submissions)
        invalid = {site: Verdict("left_out", reason) for site, reason in closed_round.invalid_updates.items()}
        candidate = (base + decision.update).astype(np.float32)
        best, metrics, refusal = state.best, None, None
        if self.gated:
            best = best or validation.evaluate_model(self.network, base)
            metrics = validation.evaluate_model(self.network, candidate)
            refusal = validation.get_rejection_reason(metrics, best)
            if metrics and not refusal and (best is None or metrics.accuracy > best.accuracy):
                best = metrics
        verdicts, weights = {**decision.verdicts, **invalid}, None if refusal else candidate
        next_state = AggregatorState(decision.memory, best)
        return RoundResult(closed_round.number, verdicts, weights, refusal, metrics, next_state)
