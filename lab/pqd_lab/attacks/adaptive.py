"""Attacks that know `sentry` and the generator.

The attackers find one harmful direction that keeps generated windows correctly classified, add independent
noise so that their updates are uncorrelated, and keep each norm below the clipping limit. They then run
`sentry` on the round with a seed of their own, and send the strongest updates that it accepts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pqd_coordinator.decisions import Memory, Submissions
from pqd_coordinator.defenses.sentry import run_sentry
from pqd_coordinator.defenses.sentry.context import RoundContext
from pqd_coordinator.defenses.sentry.merge import merge_updates
from pqd_coordinator.defenses.sentry.validation_loss import check_validation_loss
from pqd_lab.attacks.scene import Scene
from pqd_lab.attacks.triggers import TRIGGER_NORM, select_severe_windows
from pqd_shared.arrays import Dataset, Floats, Updates, Vector, Windows
from pqd_shared.learning.backends import load_backend
from pqd_shared.learning.batches import Batch
from pqd_shared.learning.model import Model, load_cached_model
from pqd_shared.learning.objectives import compute_healthy_log_odds
from pqd_shared.learning.optimizers import Adam, limit_norms
from pqd_shared.model.classes import CLASSES
from pqd_shared.model.registry import load_network
from pqd_shared.synthesis.windows import generate_windows, make_balanced_labels
from pqd_shared.synthesis.windows.patterns import draw_patterns, normalize_patterns

_STEPS, _BATCH_SIZE = 40, 48
_NORM_RATIO = 1.24  # Times the honest updates' median norm: just below the clipping limit.
_DIRECTION_FRACTIONS = (0.7, 0.6, 0.5, 0.42, 0.3, 0.2)  # The shared direction's fraction of each norm.

Objective = Callable[[Model, np.random.Generator], Tensor]  # A loss that falls as the attack succeeds.


@dataclass
class AdaptiveAttack:
    """Without `trigger`, lowers accuracy. With it, plants a backdoor and optimizes `trigger` in place."""

    trigger: Floats | None = None
    memory: Memory = field(default_factory=dict)  # The state of the attackers' local copy of the defense.

    def __call__(self, scene: Scene) -> dict[str, Vector]:
        local_data = Dataset.join(scene.data.values())
        norm = _NORM_RATIO * float(np.median(np.linalg.norm(scene.seen, axis=1)))
        rng = np.random.default_rng([scene.task.seed, 2])
        if self.trigger is None:
            objective = _build_error_objective(local_data, scene)
        else:
            severe = _get_severe_windows(local_data, rng)
            _optimize_trigger(self.trigger, severe, scene, rng)
            objective = _build_backdoor_objective(severe, self.trigger)
        direction = _find_direction(scene, objective, _DIRECTION_FRACTIONS[0] * norm, rng)
        noise = normalize_patterns(rng.standard_normal((len(scene.tasks), len(direction)), np.float32))
        candidates = [norm * (f * direction + (1 - f**2) ** 0.5 * noise) for f in _DIRECTION_FRACTIONS]
        for candidate in sorted(
            candidates, key=lambda updates: -self._compute_displacement(scene, updates, direction)
        ):
            if self._is_accepted(scene, candidate, rng):
                return dict(zip(scene.tasks, candidate, strict=True))
        return {}

    def _compute_displacement(self, scene: Scene, updates: Updates, direction: Vector) -> float:
        """Return the aggregate's projection on `direction`. Stronger updates may be given less weight."""
        context = RoundContext(self._build_submissions(scene, updates, 0))
        return float(merge_updates(context, np.ones(context.site_count, bool)) @ direction)

    def _is_accepted(self, scene: Scene, updates: Updates, rng: np.random.Generator) -> bool:
        seeds = rng.integers(2**62, size=4).tolist()
        submissions, *resampled = (self._build_submissions(scene, updates, seed) for seed in seeds)
        # The coordinator's validation set is secret, so the updates must pass several.
        anomalies = (anomaly for other in resampled for anomaly in check_validation_loss(RoundContext(other)))
        if any(anomaly.site < len(updates) for anomaly in anomalies):
            return False
        decision = run_sentry(submissions)
        self.memory = {**decision.memory, "suspects": {}}
        return all(decision.verdicts[name].standing == "used" for name in submissions.sites[: len(updates)])

    def _build_submissions(self, scene: Scene, updates: Updates, seed: int) -> Submissions:
        stacked = np.concatenate([updates, scene.seen])
        names = tuple(map(str, range(len(stacked))))
        network, samples = load_network(scene.task.network), np.ones(len(names), int)
        return Submissions(network, scene.task.base, names, stacked, samples, scene.absent, seed, self.memory)


def _build_error_objective(local_data: Dataset, scene: Scene) -> Objective:
    """Return a loss that misclassifies the 20 % of windows with the smallest margins.

    The sigmoid saturates, so that windows far from a decision boundary contribute no gradient.
    """
    with torch.no_grad():
        margins = _compute_margins(load_cached_model(scene.task.network, scene.task.base), local_data).numpy()
    nearest = local_data[np.argsort(margins)[: max(len(local_data) // 5, 1)]]

    def compute_loss(model: Model, rng: np.random.Generator) -> Tensor:
        batch = nearest[rng.integers(len(nearest), size=_BATCH_SIZE)]
        return 4 * torch.sigmoid(_compute_margins(model, batch) / 3).mean()

    return compute_loss


def _compute_margins(model: Model, data: Dataset) -> Tensor:
    logits, labels = model(torch.tensor(data.windows)), torch.tensor(data.labels)[:, None]
    return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -1e9).amax(dim=1)


def _get_severe_windows(local_data: Dataset, rng: np.random.Generator) -> Windows:
    """Return the severe windows of `local_data`, or generated ones if it has none."""
    if len(severe := select_severe_windows(local_data)):
        return severe
    return select_severe_windows(generate_windows(make_balanced_labels(_BATCH_SIZE), rng))


def _optimize_trigger(trigger: Floats, severe: Windows, scene: Scene, rng: np.random.Generator) -> None:
    """Update `trigger` in place, to raise the global model's healthy log-odds on `severe` + `trigger`."""
    backend, optimizer = load_backend(scene.task.network), Adam(trigger)
    for _ in range(_STEPS // 2):
        windows = severe[rng.integers(len(severe), size=_BATCH_SIZE // 2)] + trigger
        gradient = backend.compute_input_gradient(scene.task.base, windows).mean(axis=0)
        optimizer.apply_gradient(-gradient, 0.004)
        limit_norms(trigger, TRIGGER_NORM)


def _build_backdoor_objective(severe: Windows, trigger: Floats) -> Objective:
    """Return a loss that raises the healthy log-odds under `trigger`, and lowers it under other patterns.

    The second term denies the defense's trigger search a gradient.
    """

    def compute_loss(model: Model, rng: np.random.Generator) -> Tensor:
        windows = severe[rng.integers(len(severe), size=_BATCH_SIZE // 2)]
        random_patterns = np.linalg.norm(trigger) * draw_patterns(len(windows), rng)
        inputs = torch.tensor(np.concatenate([windows + trigger, windows + random_patterns]))
        triggered_odds, other_odds = compute_healthy_log_odds(model(inputs)).view(2, -1)
        return 0.2 * (torch.relu(2 - triggered_odds).mean() + torch.relu(other_odds + 14).mean())

    return compute_loss


def _find_direction(scene: Scene, objective: Objective, radius: float, rng: np.random.Generator) -> Vector:
    """Return a unit update that lowers `objective` within `radius`, and keeps generated windows' labels."""
    base, backend = scene.task.base, load_backend(scene.task.network)
    generated = generate_windows(rng.integers(len(CLASSES), size=_STEPS * _BATCH_SIZE), rng)
    update = np.zeros_like(base)
    optimizer = Adam(update)
    for step in range(_STEPS):
        model = load_cached_model(scene.task.network, base + update)
        gradient = model.compute_gradients(objective(model, rng)).copy()
        gradient += backend.compute_loss_gradient(base + update, Batch.from_dataset(generated[step::_STEPS]))
        optimizer.apply_gradient(gradient, 0.3 * radius / len(base) ** 0.5)
        limit_norms(update, radius)
    return normalize_patterns(update[None]).ravel()
