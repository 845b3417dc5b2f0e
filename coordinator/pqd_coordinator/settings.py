"""The options of `pqd-coordinator serve`, from flags or from settings.toml."""

from typing import Annotated, Self

from pydantic import ConfigDict, Field, model_validator

from pqd_coordinator.defenses import DEFAULT_DEFENSE
from pqd_coordinator.rounds.state_machine import RoundConfig
from pqd_shared.learning.task import Recipe
from pqd_shared.limits import MAX_SITES
from pqd_shared.mqtt.options import BrokerOptions


class ServeSettings(BrokerOptions):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    listen: str | None = None
    http: str | None = None
    rounds: Annotated[int, Field(ge=1)] | None = None
    min_sites: Annotated[int, Field(ge=1, le=MAX_SITES)] | None = None
    deadline: Annotated[float, Field(gt=0)] = RoundConfig.deadline_s
    interval: Annotated[float, Field(ge=0)] = RoundConfig.interval_s
    defense: str = DEFAULT_DEFENSE
    attackers: Annotated[int, Field(ge=0)] | None = None
    model: str | None = None
    recipe: Recipe = "field"
    from_scratch: bool = False

    @model_validator(mode="after")
    def _validate_single_broker(self) -> Self:
        if self.listen and self.broker:
            raise ValueError(
                "--listen runs the embedded broker and --broker uses another. Give one of the two"
            )
        return self

    def to_round_config(self, from_scratch: bool) -> RoundConfig:
        return RoundConfig(
            min_sites=self.min_sites or (RoundConfig.min_sites if self.broker else 1),
            deadline_s=self.deadline,
            interval_s=self.interval,
            rounds=self.rounds,
            recipe=self.recipe,
            from_scratch=from_scratch,
        )
