from pathlib import Path

import pytest
from pydantic import BaseModel, PositiveInt

from pqd_agent.settings import StartSettings
from pqd_shared.errors import InputError
from pqd_shared.settings import load_settings

CANONICAL_TEXT = "min_sites = 4\ndata = 'C:\\temp\\new données'\n"


class Settings(BaseModel):
    min_sites: PositiveInt = 3
    data: Path | None = None


def load_file(directory, content, **command_line):
    (directory / "settings.toml").write_bytes(content)
    return load_settings(Settings, directory, command_line)


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_TEXT.encode(),
        CANONICAL_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        CANONICAL_TEXT.replace("\n", "\r\n").encode("utf-16"),
        CANONICAL_TEXT.replace("min_sites", "Min-Sites").encode(),
        CANONICAL_TEXT.replace("4", '"4"').encode(),
        CANONICAL_TEXT.replace("'", '"').encode(),
        CANONICAL_TEXT.replace("'", '"').replace("\\", "\\\\").encode(),
    ],
)
def test_settings_are_independent_of_encoding_case_and_quoting(tmp_path, content):
    assert load_file(tmp_path, content) == Settings(min_sites=4, data=tmp_path / "C:\\temp\\new données")


def test_command_line_overrides_only_options_that_are_set(tmp_path):
    settings = load_file(tmp_path, b"min-sites = 4\ndata = 'a'", min_sites=7, data=None)

    assert settings == Settings(min_sites=7, data=tmp_path / "a")


@pytest.mark.parametrize(
    ("content", "command_line", "message"),
    [
        (b"min-site = 4", {}, "settings.toml: 'min-site' is not a setting.*min-sites"),
        (b"min-sites = 'many'", {}, "settings.toml: min-sites = 'many' cannot be used"),
        (b"min-sites = 1\nMIN_SITES = 2", {}, "twice"),
        ("data = “a”".encode(), {}, "is not TOML.*straight quotes"),
        (b"min-sites: 4", {}, "is not TOML.*line 1"),
        (b"", {"min_sites": 0}, "--min-sites 0 cannot be used: input should be greater than 0"),
    ],
)
def test_error_names_location_of_invalid_setting(tmp_path, content, command_line, message):
    with pytest.raises(InputError, match=message):
        load_file(tmp_path, content, **command_line)


def load_site_settings(directory, text, **command_line):
    (directory / "settings.toml").write_text(text)
    return load_settings(StartSettings, directory, command_line)


def test_section_keys_are_normalized(tmp_path):
    assert load_site_settings(tmp_path, "[Thresholds]\nSag_PU = 0.85").thresholds.sag_pu == 0.85


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sag-pu = 85", "sag-pu = 85 cannot be used"),
        ("sag = 0.85", "'sag' is not a setting.*sag-pu"),
        ("nominal = 230", "'nominal' stands in a .section.. Move it"),
    ],
)
def test_error_names_invalid_key_in_section(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        load_site_settings(tmp_path, f"[thresholds]\nthd = 0.05\n{line}")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("watch:drop", "watch:{}/drop"),
        ("adc", "{}/adc"),
        ("/run/adc", "/run/adc"),
        ("sv:eth1", "sv:eth1"),
        ("-", "-"),
    ],
)
def test_source_path_in_file_is_relative_to_its_directory(tmp_path, source, expected):
    assert load_site_settings(tmp_path, f"source = '{source}'").source == expected.format(tmp_path)
    assert load_site_settings(tmp_path, "source = 'demo'", source=source).source == source
