"""The table of attacks. Modules are imported on demand, so that `--help` lists them without numpy."""

from dataclasses import dataclass
from inspect import isclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from pqd_shared.errors import InputError
from pqd_shared.extras import require_lab_extra

if TYPE_CHECKING:
    from pqd_lab.attacks.scene import Attack
    from pqd_shared.arrays import Floats
    from pqd_shared.learning.task import Trainer


@dataclass(frozen=True)
class _Entry:
    path: str  # MODULE:NAME in this package: a function, or a class that is instantiated for each run.
    is_independent: bool = False  # It is a `Trainer` that one site runs alone, not an `Attack`.
    has_trigger: bool = False  # Its constructor takes a backdoor trigger.
    needs_torch: bool = False


_ATTACKS = {
    "random-labels": _Entry("random_labels:train_random_labels", is_independent=True),
    "outlier-relabel": _Entry("outlier_relabel:train_outlier_relabel", is_independent=True),
    "feature-scaling": _Entry("feature_scaling:train_feature_scaling", is_independent=True),
    "label-flip": _Entry("label_flip:train_label_flip", is_independent=True),
    "backdoor": _Entry("backdoor:BackdoorTrainer", is_independent=True, has_trigger=True),
    "targeted-replacement": _Entry("targeted_replacement:run_targeted_replacement"),
    "outlier-replacement": _Entry("outlier_relabel:run_outlier_replacement"),
    "lie": _Entry("lie:run_lie"),
    "statopt": _Entry("statopt:run_statopt"),
    "mimic": _Entry("mimic:run_mimic"),
    "min-max": _Entry("min_max:run_min_max"),
    "min-sum": _Entry("min_max:run_min_sum"),
    "ipm": _Entry("ipm:run_ipm"),
    "on-off": _Entry("on_off:run_on_off"),
    "adaptive": _Entry("adaptive:AdaptiveAttack", needs_torch=True),
    "adaptive-backdoor": _Entry("adaptive:AdaptiveAttack", has_trigger=True, needs_torch=True),
}
ATTACK_NAMES = tuple(_ATTACKS)
POISONER_NAMES = tuple(name for name, entry in _ATTACKS.items() if entry.is_independent)
BACKDOOR_NAMES = tuple(name for name, entry in _ATTACKS.items() if entry.has_trigger)


def load_attack(name: str, trigger: Floats | None = None) -> Attack:
    if name not in _ATTACKS:
        raise InputError(f"There is no attack named {name!r}. Choose from {', '.join(ATTACK_NAMES)}.")
    target = _load_entry(name, trigger)
    attack: Attack = (lambda scene: scene.train(target)) if name in POISONER_NAMES else target
    return attack


def load_poisoner(name: str, trigger: Floats | None = None) -> Trainer:
    """Return the independent attack `name` as a trainer, which a live site can run."""
    if name not in POISONER_NAMES:
        raise InputError(f"One site cannot run {name!r} alone. Choose from {', '.join(POISONER_NAMES)}.")
    trainer: Trainer = _load_entry(name, trigger)
    return trainer


def _load_entry(name: str, trigger: Floats | None) -> Any:
    from pqd_lab.attacks.triggers import make_trigger

    if (entry := _ATTACKS[name]).needs_torch:
        require_lab_extra(f"The attack {name!r}", "torch")
    target = resolve_name(f"{__name__}.{entry.path}")
    if entry.has_trigger:
        return target(make_trigger() if trigger is None else trigger)
    return target() if isclass(target) else target
