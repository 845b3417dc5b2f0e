"""The table of defenses. A defense's module is imported when it is loaded, so that listing them is fast."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pqd_shared.errors import InputError

if TYPE_CHECKING:
    from pqd_coordinator.decisions import Defense


def _load(module_name: str) -> ModuleType:
    return import_module(f"{__name__}.{module_name}")


def _compose(aggregate: Any, update_filter: Any = None) -> Any:
    return _load("stages").FilteredAggregator(aggregate, update_filter)


# Each factory takes the value of `--attackers`.
DEFENSES: dict[str, Callable[[int | None], Defense]] = {
    "sentry": lambda _: _load("sentry").run_sentry,
    "fedavg": lambda _: _compose(_load("fedavg").compute_fedavg),
    "median": lambda _: _compose(_load("median").compute_median),
    "fft": lambda _: _compose(_load("fft").compute_fft),
    "fft-mode": lambda _: _compose(_load("fft").compute_fft_mode),
    "flaegis": lambda _: _compose(_load("fft").compute_fft, _load("flaegis").filter_flaegis),
    "flaegis-no-sax": lambda _: _compose(_load("fft").compute_fft, _load("flaegis").filter_without_sax),
    "flaegis-no-fft": lambda _: _compose(_load("fedavg").compute_fedavg, _load("flaegis").filter_flaegis),
    "signguard": lambda _: _compose(_load("fedavg").compute_mean, _load("signguard").filter_signguard),
    "signguard+fft": lambda _: _compose(_load("fft").compute_fft, _load("signguard").filter_signguard),
    "feddmc": lambda _: _compose(_load("fedavg").compute_fedavg, _load("feddmc").filter_feddmc),
    "feddmc+fft": lambda _: _compose(_load("fft").compute_fft, _load("feddmc").filter_feddmc),
    "lomar": lambda _: _compose(_load("fedavg").compute_fedavg, _load("lomar").filter_lomar),
    "lomar+fft": lambda _: _compose(_load("fft").compute_fft, _load("lomar").filter_lomar),
    "trimmed-mean": lambda count: _compose(partial(_load("trimmed_mean").compute_trimmed_mean, count)),
    "krum": lambda count: partial(_load("krum").select_krum, count),
}
DEFAULT_DEFENSE = "sentry"
DEFENSE_NAMES = tuple(DEFENSES)
PUBLISHED_NAMES = tuple(name for name in DEFENSES if name != "sentry")


def load_defense(name: str, attackers: int | None = None) -> Defense:
    """`attackers` is the count that `trimmed-mean` and `krum` assume. Default: 40 % of the participants."""
    if name not in DEFENSES:
        raise InputError(f"There is no defense named {name!r}. Choose from {', '.join(DEFENSES)}.")
    return DEFENSES[name](attackers)
