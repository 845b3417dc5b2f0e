"""The options of `pqd-agent start`, from flags or from the site's settings file."""

from pathlib import Path
from typing import Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from pqd_agent.monitor.thresholds import Thresholds
from pqd_agent.signal_options import SignalOptions
from pqd_agent.sources.registry import resolve_source_path
from pqd_shared.limits import CAPTURE_BUDGET_BYTES, MAX_TOPIC_BYTES
from pqd_shared.mqtt.options import BrokerOptions
from pqd_shared.protocol.invites import BrokerConfig

ALARM_PASSWORD_VARIABLE = "PQD_ALARM_BROKER_PASSWORD"
LOCAL_BROKER = "mqtt://127.0.0.1:1883"


class StartSettings(BrokerOptions, SignalOptions):
    join: Path | None = None
    data: Path | None = None
    source: str | None = None
    http: str | None = Field(default=None, coerce_numbers_to_str=True)
    monthly_mb: float = Field(default=500, gt=0)
    capture_mb: float = Field(default=CAPTURE_BUDGET_BYTES / 1e6, gt=0, le=1e9)
    share_events: bool = False
    thresholds: Thresholds = Thresholds()
    alarm_topic: str | None = None
    alarm_broker: str | None = Field(default=None, repr=False)
    alarm_broker_ca: Path | None = None
    alarm_broker_certificate: Path | None = None
    alarm_broker_key: Path | None = None
    alarm_broker_password_file: Path | None = None

    @field_validator("source")
    @classmethod
    def _resolve_source_path(cls, source: str | None, info: ValidationInfo) -> str | None:
        """A relative path in the settings file is relative to the directory of that file."""
        directory = (info.context or {}).get("source")
        return resolve_source_path(source, directory) if source and directory else source

    @field_validator("alarm_topic")
    @classmethod
    def _validate_alarm_topic(cls, topic: str | None) -> str | None:
        if topic is None:
            return None
        if not topic.isprintable() or not 0 < len(topic.encode()) <= MAX_TOPIC_BYTES:
            raise ValueError(f"a topic is 1 to {MAX_TOPIC_BYTES} bytes of plain text")
        if topic.startswith("$") or {"+", "#"} & set(topic):
            raise ValueError("give one topic, such as plant/voltage, with no + or # and no leading $")
        return topic

    @model_validator(mode="after")
    def _require_alarm_topic(self) -> Self:
        if not self.alarm_topic and any(self._get_alarm_options().values()):
            raise ValueError("Alarms need a topic on their broker. Give --alarm-topic as well")
        return self

    def get_alarm_broker(self) -> BrokerConfig | None:
        """Return the broker for alarms, or None if there is no `alarm_topic`."""
        if not self.alarm_topic:
            return None
        options = self._get_alarm_options() | {"broker": self.alarm_broker or LOCAL_BROKER}
        return BrokerOptions.model_validate(options).to_broker_config(ALARM_PASSWORD_VARIABLE, "alarm-broker")

    def _get_alarm_options(self) -> dict[str, object]:
        return {name: getattr(self, f"alarm_{name}") for name in BrokerOptions.model_fields}
