"""Paths, skip conditions and the installed commands."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data"


def skip_unless(condition, reason):
    """Skip the test with `reason` if `condition` is false. In CI, fail it instead."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def get_command_path(name, *arguments):
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def run_command(name, *arguments, timeout=120, **options):
    """Run the installed command `name` to completion, capturing its output as text."""
    return subprocess.run(
        get_command_path(name, *arguments),
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )


def parse_json_lines(text, kind=None):
    lines = [json.loads(line) for line in text.splitlines()]
    return [line for line in lines if kind in (None, line["type"])]
