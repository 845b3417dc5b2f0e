"""Each site's reported status, liveness and rate limits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from pqd_shared.limits import HEARTBEAT_BURST, HEARTBEATS_PER_S, MODEL_BURST, MODELS_PER_S
from pqd_shared.protocol.messages import Exclusion
from pqd_shared.protocol.rate_limits import TokenBucket
from pqd_shared.protocol.versions import Version

BUSY_HEARTBEAT_S = 15.0
IDLE_HEARTBEAT_S = 600.0  # Links are metered.
_TIMEOUT_INTERVALS = 2.5  # One lost heartbeat must not take a site offline.
_REPLY_TIMEOUT_S = _TIMEOUT_INTERVALS * BUSY_HEARTBEAT_S
_create_heartbeat_limit = partial(TokenBucket, HEARTBEAT_BURST, HEARTBEATS_PER_S)


@dataclass(frozen=True)
class SiteStatus:
    """The part of a session that is stored, in the column `sites.report`."""

    acked_sequence: int = 0  # The counter of its latest heartbeat.
    dataset_revision: str = ""  # Empty when it cannot train.
    compatible: bool = True
    model_version: Version | None = None  # The newest that it has stored.
    note: str = ""
    shares_events: bool = False
    in_use: str = ""  # The version that it classifies with, if that is not `model_version`.
    has_left: bool = False
    exclusion: Exclusion | None = None

    def to_json(self) -> dict[str, object]:
        return {
            "heard": self.acked_sequence,
            "offer": self.dataset_revision,
            "compatible": self.compatible,
            "holds": self.model_version and list(self.model_version),
            "note": self.note,
            "shares_events": self.shares_events,
            "in_use": self.in_use,
            "has_left": self.has_left,
            "exclusion": self.exclusion and self.exclusion.model_dump(),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            acked_sequence=stored["heard"],
            dataset_revision=stored["offer"],
            compatible=stored["compatible"],
            model_version=stored["holds"] and Version(*stored["holds"]),
            note=stored["note"],
            shares_events=stored["shares_events"],
            in_use=stored.get("in_use", ""),
            has_left=stored.get("has_left", False),
            exclusion=stored.get("exclusion") and Exclusion.model_validate(stored["exclusion"]),
        )


@dataclass
class SiteSession:
    status: SiteStatus = field(default_factory=SiteStatus)
    last_seen_s: float = -math.inf
    download_until_s: float = -math.inf  # The estimated end of a model download, which delays heartbeats.
    sealing_key: bytes = b""  # From its latest heartbeat.
    _online_until_s: float = -math.inf
    _reply_deadline_s: float = math.inf  # Finite from a disconnection until the site's next message.
    _interval_s: float = 0
    heartbeat_limit: TokenBucket = field(default_factory=_create_heartbeat_limit)
    download_limit: TokenBucket = field(default_factory=lambda: TokenBucket(MODEL_BURST, MODELS_PER_S))
    # A separate limit, so that replayed messages cannot exhaust `heartbeat_limit`.
    replay_reply_limit: TokenBucket = field(default_factory=lambda: TokenBucket(5, 0.2))

    def is_online(self, now_s: float) -> bool:
        online_until_s = min(self._online_until_s, self._reply_deadline_s)
        return now_s < max(online_until_s, self.download_until_s + _REPLY_TIMEOUT_S)

    def record_disconnection(self, now_s: float) -> None:
        """Take the site offline unless a message arrives within `_REPLY_TIMEOUT_S` of `now_s`."""
        self._reply_deadline_s = min(self._reply_deadline_s, now_s + _REPLY_TIMEOUT_S)

    def record_goodbye(self, now_s: float) -> None:
        self.last_seen_s, self._online_until_s, self.download_until_s = now_s, -math.inf, -math.inf

    def record_round(self, round_number: int, exclusion_reason: str | None) -> None:
        """`exclusion_reason` is None if the published model includes the site's update."""
        exclusion, previous = None, self.status.exclusion
        if exclusion_reason is not None:
            round_count = previous.round_count + 1 if previous else 1
            exclusion = Exclusion(round=round_number, round_count=round_count, reason=exclusion_reason[:300])
        self.status = replace(self.status, exclusion=exclusion)

    def record_heartbeat(self, now_s: float, interval_s: float) -> None:
        self.last_seen_s, self._reply_deadline_s = now_s, math.inf
        self._restart_timeout(now_s, interval_s)

    def set_heartbeat_interval(self, now_s: float, interval_s: float) -> None:
        """If `interval_s` has changed, restart the liveness timeout from `now_s`."""
        if interval_s != self._interval_s:
            self._restart_timeout(now_s, interval_s)

    @property
    def can_train(self) -> bool:
        return bool(self.status.dataset_revision) and self.status.compatible

    def _restart_timeout(self, now_s: float, interval_s: float) -> None:
        self._online_until_s, self._interval_s = now_s + _TIMEOUT_INTERVALS * interval_s, interval_s


class SessionTable(dict[str, SiteSession]):
    """Sessions by site name. A lookup creates a missing entry, so look up only authenticated names."""

    def __missing__(self, name: str) -> SiteSession:
        return self.setdefault(name, SiteSession())

    def get_participants(self) -> dict[str, str]:
        """Return the dataset revision of each site that can train, online or not."""
        return {name: site.status.dataset_revision for name, site in self.items() if site.can_train}

    def get_online_participants(self, now_s: float) -> dict[str, str]:
        participants = self.get_participants().items()
        return {name: revision for name, revision in participants if self[name].is_online(now_s)}

    def is_version_distributed(self, version: Version, now_s: float) -> bool:
        """Return whether every online, compatible site holds `version`."""
        online = (site.status for site in self.values() if site.is_online(now_s))
        return all(status.model_version == version or not status.compatible for status in online)
