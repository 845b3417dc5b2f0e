"""The parameters of a simulation, apart from its data."""

from dataclasses import dataclass

from pqd_coordinator.defenses import DEFAULT_DEFENSE
from pqd_coordinator.rounds.schedule import FIRST_RUN_ROUNDS, FROM_SCRATCH_ROUNDS
from pqd_lab.results import should_start_from_scratch
from pqd_shared.errors import InputError
from pqd_shared.learning.task import Recipe
from pqd_shared.limits import MAX_SITES
from pqd_shared.model.registry import DEFAULT_NETWORK, load_network

_PAPER_ROUNDS = 80
_MAX_SKEW = 1_000_000  # A Dirichlet alpha that is indistinguishable from an even split.


@dataclass(frozen=True)
class Scenario:
    network: str = DEFAULT_NETWORK
    recipe: Recipe = "field"
    from_scratch: bool = False
    seed: int = 0
    rounds: int | None = None  # None selects the recipe's default.
    sites: int = 10
    skew: float | None = None  # The Dirichlet alpha of each class's partition. None gives an even split.
    varied: bool = False  # Each site has its own noise and background distortion.
    dropout: float = 0  # The probability that an honest site misses a round.
    absent: int = 0  # Honest sites that miss every round.
    attack: str | None = None  # A name, or FILE.py:NAME.
    attackers: int = 0
    redraw: bool = False  # The attackers are resampled in each round.
    blind: bool = False  # The attackers see only their own updates.
    trigger: str = "tone"  # One of `TRIGGER_KINDS`. `seed` selects the pattern.
    defense: str = DEFAULT_DEFENSE  # A name, `oracle`, or FILE.py:NAME.

    def __post_init__(self) -> None:
        if not 1 <= self.sites <= MAX_SITES:
            raise InputError(f"--sites is {self.sites:,}. Give 1 to {MAX_SITES:,}.")
        if self.skew is not None and not 0 < self.skew <= _MAX_SKEW:
            raise InputError(
                f"--skew is {self.skew}. Give a number above 0, up to {_MAX_SKEW:,}; "
                "0.5 is a strong skew, 10 a mild one."
            )
        if not 0 <= self.dropout < 1:
            raise InputError(f"--dropout is {self.dropout}. Give a probability in [0, 1), such as 0.2.")
        if self.attackers and not self.attack:
            raise InputError("--attackers is given without an attack. Add --attack NAME.")
        if 2 * self.absent >= self.sites:
            raise InputError(f"{self.absent} of {self.sites} sites absent leave no quorum. Lower --absent.")
        if self.attackers + self.absent >= self.sites:
            raise InputError(f"{self.attackers} attackers leave no honest site. Lower --attackers.")

    def to_json(self) -> dict[str, object]:
        """The options in the `result` line, and in the key of a cached run."""
        return {
            "network": self.network,
            "recipe": self.recipe,
            "from_scratch": self.from_scratch,
            "seed": self.seed,
            "rounds": self.rounds,
            "sites": self.sites,
            "skew": self.skew,
            "varied": self.varied,
            "dropout": self.dropout,
            "absent": self.absent,
            "attack": self.attack,
            "attackers": self.attackers,
            "redraw": self.redraw,
            "blind": self.blind,
            "trigger": self.trigger,
            "defense": self.defense,
        }

    @property
    def starts_from_scratch(self) -> bool:
        return should_start_from_scratch(load_network(self.network), self.recipe, self.from_scratch)

    @property
    def total_rounds(self) -> int:
        service_rounds = FROM_SCRATCH_ROUNDS if self.starts_from_scratch else FIRST_RUN_ROUNDS
        return self.rounds or (_PAPER_ROUNDS if self.recipe == "paper" else service_rounds)
