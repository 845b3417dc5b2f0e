"""The states that `status`, the API and the metrics report. Their values are public."""

from enum import StrEnum, auto


class CoordinatorState(StrEnum):
    STOPPED = auto()
    STARTING = auto()
    WAITING = auto()  # A training run is incomplete, and no round is open.
    TRAINING = auto()
    STALLED = auto()  # The open round has passed a deadline without a quorum.
    IDLE = auto()  # The training run is complete. New data starts another.
    FINISHED = auto()  # All of `--rounds` are stored.


class SiteState(StrEnum):
    """In the order in which sites are listed."""

    UPGRADE_NEEDED = "upgrade needed"
    OFFLINE = auto()
    ONLINE = auto()
    LEFT = auto()
    REVOKED = auto()


FORMER_MEMBER_STATES = (SiteState.LEFT, SiteState.REVOKED)
