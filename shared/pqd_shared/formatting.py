"""Formatting of timestamps, durations and counts for the terminal, the pages and JSON."""

from datetime import UTC, datetime, timedelta, tzinfo


def add_seconds(timestamp: datetime, elapsed_s: float) -> datetime:
    """Return `timestamp` plus `elapsed_s` of real time. `+` adds wall-clock time, which summer time skips."""
    if timestamp.tzinfo is None:
        return timestamp + timedelta(seconds=elapsed_s)
    return (timestamp.astimezone(UTC) + timedelta(seconds=elapsed_s)).astimezone(timestamp.tzinfo)


def format_iso_time(unix_s: float, zone: tzinfo | None = None, precision: str = "seconds") -> str:
    return datetime.fromtimestamp(unix_s, UTC).astimezone(zone).isoformat("T", precision)


def format_zone(timestamp: datetime) -> str:
    if timestamp.tzinfo is None:
        return "(zone unknown)"
    offset = f"{timestamp:%z}"
    return f"UTC{offset[:3]}:{offset[3:5]}" if timestamp.utcoffset() else "UTC"


def format_timestamp(
    timestamp: datetime | str | float, precision: str = "seconds", zone: tzinfo | None = None
) -> str:
    """Format a datetime, an ISO 8601 string, or Unix time. Unix time is shown in `zone` (default: local)."""
    if isinstance(timestamp, str):
        timestamp = datetime.fromisoformat(timestamp)
    elif not isinstance(timestamp, datetime):
        timestamp = datetime.fromtimestamp(timestamp, UTC).astimezone(zone)
    return f"{timestamp.replace(tzinfo=None).isoformat(' ', precision)} {format_zone(timestamp)}"


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms" if seconds < 0.1 else f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.2f} s"
    minutes, remainder_s = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} d" + f" {hours % 24} h" * bool(hours % 24)
    if hours:
        return f"{hours} h" + f" {minutes} min" * bool(minutes)
    return f"{minutes} min" + f" {remainder_s} s" * bool(remainder_s)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
