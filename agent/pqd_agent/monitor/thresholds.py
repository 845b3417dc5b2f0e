"""Event thresholds. The voltage levels are those of IEC 61000-4-30, per unit of nominal."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Thresholds(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        alias_generator=lambda name: name.replace("_", "-"),
        populate_by_name=True,
    )

    sag_pu: float = Field(default=0.90, gt=0, lt=1)
    swell_pu: float = Field(default=1.10, gt=1, le=2)
    interruption_pu: float = Field(default=0.10, gt=0, lt=1)
    hysteresis_pu: float = Field(default=0.02, ge=0, lt=1)
    sustained_s: float = Field(default=60, gt=0)  # Then a sag is undervoltage, and a swell overvoltage.
    frequency_pu: float = Field(default=0.03, gt=0, lt=0.2)
    frequency_cycles: int = Field(default=10, ge=1, le=100)
    thd: float = Field(default=0.08, gt=0, lt=1)  # The limit of EN 50160.
    flicker_pu: float = Field(default=0.03, gt=0, lt=1)  # RMS, peak to peak; above a 2 % load step.
    notch_pu: float = Field(default=0.06, gt=0, lt=1)  # This and the next two are per unit of the peak.
    transient_pu: float = Field(default=0.08, gt=0, le=10)  # In a window classified as disturbed.
    impulse_pu: float = Field(default=0.15, gt=0, le=10)  # At the source's rate, for any class.

    @model_validator(mode="after")
    def _validate_level_order(self) -> Self:
        if self.interruption_pu >= self.sag_pu:
            raise ValueError("interruption-pu must be below sag-pu")
        if not self.sag_pu + self.hysteresis_pu < 1 < self.swell_pu - self.hysteresis_pu:
            raise ValueError("hysteresis-pu must be small enough for a sag or swell to end at nominal")
        return self
