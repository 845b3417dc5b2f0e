"""Resolves a scenario's attack and defense: a built-in name, or a plug-in given as FILE.py:NAME."""

import inspect
import runpy
import traceback
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np

from pqd_coordinator.decisions import Decision, Defense, Submissions, Verdict
from pqd_coordinator.defenses import DEFENSE_NAMES, PUBLISHED_NAMES, load_defense
from pqd_coordinator.defenses.fedavg import compute_fedavg
from pqd_lab.attacks import load_attack
from pqd_lab.attacks.scene import Attack, Scene
from pqd_shared.arrays import Floats, Vector
from pqd_shared.errors import InputError

ORACLE = "oracle"
_STANDINGS = get_args(get_type_hints(Verdict)["standing"])


@dataclass
class Oracle:
    """`fedavg` over the honest sites. The simulator sets both fields before each round."""

    attackers: Collection[str] = ()
    poisoning: Collection[str] = ()

    def __call__(self, submissions: Submissions) -> Decision:
        honest = np.array([site not in self.attackers for site in submissions.sites])
        verdicts = {
            **dict.fromkeys(submissions.sites, Verdict("used")),
            **dict.fromkeys(
                self.attackers, Verdict("left_out", "It is an attacker, inactive in this round.")
            ),
            **dict.fromkeys(self.poisoning, Verdict("accused", "It is an attacker.")),
        }
        subset = replace(
            submissions, updates=submissions.updates[honest], samples=submissions.samples[honest]
        )
        return Decision(compute_fedavg(subset), {site: verdicts[site] for site in submissions.sites})


def find_defense(name: str, attackers: int) -> Defense:
    if name == ORACLE:
        return Oracle()
    if name in DEFENSE_NAMES:
        return load_defense(name, attackers)
    if not _is_plugin_spec(name):
        choices = ", ".join([*DEFENSE_NAMES, ORACLE])
        raise InputError(f"There is no defense named {name!r}. Choose from {choices}, or give FILE.py:NAME.")
    plugin = _load_plugin(name)

    def run_defense(submissions: Submissions) -> Decision:
        output = plugin(submissions)
        if not isinstance(output, Decision):
            output = Decision(output, dict.fromkeys(submissions.sites, Verdict("used")))
        if not _has_valid_verdicts(output.verdicts, submissions.sites):
            raise InputError(
                f"{name} did not return one verdict for each site. Give a dict from each of `sites` to a "
                f"Verdict whose standing is one of {', '.join(_STANDINGS)}."
            )
        update = _validate_update(output.update, submissions.base, name)
        if not np.isfinite(update).all():
            raise InputError(f"{name} returned an update that is not finite. Look for a division by zero.")
        return replace(output, update=update)

    return run_defense


def is_gated(defense: str) -> bool:
    """Whether `defense` runs with the validation gate. Defenses from papers and plug-ins do not."""
    return defense in DEFENSE_NAMES and defense not in PUBLISHED_NAMES


def find_attack(name: str, trigger: Floats) -> Attack:
    if not _is_plugin_spec(name):
        return load_attack(name, trigger)
    plugin = _load_plugin(name)

    def run_attack(scene: Scene) -> dict[str, Vector]:
        # Copied, so that rows poisoned in place do not persist into the site's honest rounds.
        output = plugin(replace(scene, data=deepcopy(scene.data)))
        if not isinstance(output, Mapping):
            output = scene.all_send(output)
        if not output.keys() <= scene.tasks.keys():
            raise InputError(f"{name} returned an update for an honest site. Use only the keys of `tasks`.")
        return {site: _validate_update(update, scene.task.base, name) for site, update in output.items()}

    return run_attack


def _is_plugin_spec(name: str) -> bool:
    return ".py" in name


def _load_plugin(spec: str) -> Callable[[Any], Any]:
    """Return the function, or an instance of the class, that `spec` (FILE.py:NAME) names."""
    file, _, name = spec.rpartition(":")
    if not Path(file).is_file():
        raise InputError(f"{spec} names no function in a file that exists. Write it as my_rule.py:Name.")
    target = _call_plugin(file, runpy.run_path, file).get(name)
    if inspect.isclass(target):
        target = _call_plugin(file, target)
    if not callable(target):
        raise InputError(f"{file} has no function or callable class named {name!r}. Check the spelling.")
    return lambda argument: _call_plugin(file, target, argument)


def _call_plugin(file: str, function: Callable[..., Any], *arguments: object) -> Any:
    """Call `function`, and turn any exception into an `InputError` that names its line in `file`."""
    try:
        return function(*arguments)
    except Exception as error:  # The researcher's code may raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == file]
        location = f"{file}, line {lines[-1]}," if lines else file
        raise InputError(f"{location} failed with {type(error).__name__}: {error}. Correct it.") from error


def _has_valid_verdicts(verdicts: object, sites: Collection[str]) -> bool:
    if not isinstance(verdicts, Mapping) or verdicts.keys() != set(sites):
        return False
    return all(isinstance(value, Verdict) and value.standing in _STANDINGS for value in verdicts.values())


def _validate_update(value: Any, base: Vector, spec: str) -> Vector:
    if not isinstance(value, np.ndarray) or value.shape != base.shape or value.dtype.kind not in "fiu":
        raise InputError(f"{spec} did not return an update. Return a real numpy array of shape {base.shape}.")
    return value.astype(np.float32)
