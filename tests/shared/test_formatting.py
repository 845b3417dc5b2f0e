"""Formatting and parsing of times, and chart geometry."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from pqd_shared.errors import InputError
from pqd_shared.formatting import format_duration, format_timestamp
from pqd_shared.parsing import parse_time
from pqd_shared.web.charts import Chart, Line, build_number_axis, build_time_axis

INDIA = timezone(timedelta(hours=5.5))


def test_durations_have_about_three_significant_digits():
    assert [format_duration(seconds) for seconds in (0.00031, 0.21, 14.694, 150, 7200, 200_000)] == [
        *("0.31 ms", "210 ms", "14.69 s", "2 min 30 s", "2 h", "2 d 7 h")
    ]


def test_timestamp_shows_its_zone_or_that_it_is_unknown():
    texts = [
        format_timestamp(datetime(2026, 3, 1, 12, tzinfo=zone), "minutes") for zone in (UTC, INDIA, None)
    ]

    assert texts == [f"2026-03-01 12:00 {zone}" for zone in ("UTC", "UTC+05:30", "(zone unknown)")]


def test_parsed_time_defaults_to_the_zone_parameter():
    noon = datetime(2026, 3, 1, 12, tzinfo=UTC)

    assert parse_time("2026-03-01T17:30", "", INDIA) == parse_time("2026-03-01T12:00Z", "", INDIA) == noon
    assert datetime.now(UTC) - parse_time("2d ago", "") == pytest.approx(
        timedelta(2), abs=timedelta(minutes=5)
    )


@pytest.mark.parametrize("text", ["soon", "-1h", "99999999w", "2026-13-01", "0001-01-01T00:00+23:00"])
def test_invalid_time_error_names_the_option(text):
    with pytest.raises(InputError, match="--since"):
        parse_time(text, "--since")


def test_downsampled_line_keeps_a_one_sample_spike_and_a_nan_gap():
    y = np.zeros(100_000)
    y[12_345], y[70_001] = 1, np.nan
    chart = Chart("", build_number_axis("", 0, len(y)), build_number_axis("", 0, 1))

    path = chart.format_path(Line(np.arange(len(y)), y, ""))

    assert (path.count(",0.0"), path.count("M"), path.count(",") < 2500) == (1, 2, True)


def test_time_axis_ticks_are_round_in_its_timezone():
    until = datetime(2026, 3, 2, 10, 17, tzinfo=INDIA)

    axis = build_time_axis(until - timedelta(days=1), until)

    assert (axis.title, [name for _, name in axis.ticks][3:6]) == (
        "Time, UTC+05:30",
        ["21:00", "2 Mar", "03:00"],
    )
