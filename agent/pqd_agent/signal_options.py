"""The options that describe a signal, from the command line or a site's settings."""

from datetime import datetime, tzinfo
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from pqd_shared.errors import InputError
from pqd_shared.limits import MAX_RATE_HZ, MAX_VOLTS, MIN_RATE_HZ
from pqd_shared.timezones import get_local_timezone, parse_timezone


class SignalOptions(BaseModel):
    """Field names are option names. None means that the source or the file supplies the value."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rate: float | None = Field(default=None, ge=MIN_RATE_HZ, le=MAX_RATE_HZ)
    frequency: float | None = None
    nominal: float | None = Field(default=None, gt=0, le=MAX_VOLTS)
    channels: tuple[str, ...] | None = Field(default=None, min_length=1, max_length=3)
    scale: float = 1.0
    timezone: str | None = None
    phases: int | None = Field(default=None, ge=1, le=3)
    sample_type: Literal["float32", "int16", "int32"] = "float32"
    # Longer than the one-second blocks in which slow ADC drivers deliver.
    stall_seconds: float = Field(default=1.5, ge=0.1, le=3600)

    @field_validator("frequency")
    @classmethod
    def _validate_frequency(cls, frequency: float | None) -> float | None:
        if frequency not in (None, 50, 60):
            raise ValueError("the nominal frequency is 50 or 60")
        return frequency

    @field_validator("scale")
    @classmethod
    def _validate_scale(cls, scale: float) -> float:
        if scale == 0:
            raise ValueError("give the volts that one unit of the samples stands for")
        return scale

    @field_validator("channels", mode="before")
    @classmethod
    def _split_channels(cls, channels: object) -> object:
        names = str(channels).split(",") if isinstance(channels, str | int) else channels
        return tuple(str(name).strip() for name in names) if isinstance(names, list | tuple) else names

    @field_validator("sample_type", mode="before")
    @classmethod
    def _normalize_sample_type(cls, name: object) -> object:
        return name.lower() if isinstance(name, str) else name

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str | None) -> str | None:
        if name is not None:
            parse_timezone(name)
        return name

    def require_nominal(self, spec: str) -> float:
        """Return `nominal`, which the live source `spec` needs."""
        if self.nominal is None:
            cause = f"--source {spec} is live, and might start in a sag."
            raise InputError(f"{cause} Give --nominal, the RMS volts of one channel.")
        return self.nominal

    def to_site_zone(self, timestamp: datetime | None) -> datetime | None:
        """Attach `timezone` to a naive `timestamp`, or convert an aware one to it."""
        if timestamp is None or self.timezone is None:
            return timestamp
        zone = parse_timezone(self.timezone)
        return timestamp.astimezone(zone) if timestamp.tzinfo else timestamp.replace(tzinfo=zone)

    def get_zone(self) -> tzinfo:
        """Return the site's zone, with its summer-time rules: `timezone`, else this machine's."""
        return parse_timezone(self.timezone) if self.timezone else get_local_timezone()

    def get_current_time(self) -> datetime:
        return datetime.now(self.get_zone())
