"""Loads a service's settings from its command line and from `settings.toml` in its state directory."""

import difflib
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from pqd_shared.errors import InputError
from pqd_shared.tables.text import decode_text

SETTINGS_FILE = "settings.toml"

# A double-quoted value with a backslash. TOML would read the \t of "C:\temp" as a tab.
_BACKSLASH_VALUE = re.compile(r'''^([^="'#\n]*=\s*)"([^"\n]*\\[^"\n]*)"''', re.MULTILINE)
_VALID_ESCAPE = re.compile(r"\\\\|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}")


def load_settings[Settings: BaseModel](
    model: type[Settings], directory: Path | None, command_line: Mapping[str, Any]
) -> Settings:
    """Validate as `model` the file in `directory`, if any, overridden by the non-None `command_line` values.

    Relative paths in the file are resolved against `directory`.
    """
    path = directory / SETTINGS_FILE if directory else None
    options = {key: value for key, value in command_line.items() if value is not None}
    file_values = _normalize_keys(_read_toml(path), model, path) if path and path.exists() else {}
    file_keys = file_values.keys() - options.keys()
    try:  # The context lets a validator resolve a path inside a string, as in `source`.
        settings = model.model_validate(file_values | options, context=dict.fromkeys(file_keys, directory))
    except ValidationError as error:
        raise InputError(_describe_error(error.errors()[0], options, file_values, path)) from None
    paths = {
        key: Path(directory or "", value.expanduser())
        for key in file_keys
        if isinstance(value := getattr(settings, key), Path)
    }
    return settings.model_copy(update=paths)


def _describe_error(
    error: Mapping[str, Any], options: Mapping[str, Any], file_values: Mapping[str, Any], path: Path | None
) -> str:
    """Return a message for pydantic's `error` that names the flag or the file entry with the value."""
    cause = error["msg"].removeprefix("Value error, ").rstrip(".")
    if not error["loc"]:
        return f"{cause}."
    key = str(error["loc"][0])
    option = key.replace("_", "-")
    if error["type"] == "missing":
        return f"--{option} is needed. Give it" + (f", or set {option} in {path}." if path else ".")
    if key in options:
        location = f"--{option} {options[key]}"
    elif isinstance(file_values.get(key), dict) and len(error["loc"]) > 1:
        location = f"{path}: {str(error['loc'][1]).replace('_', '-')} = {error['input']!r}"
    else:
        location = f"{path}: {option} = {file_values.get(key)!r}"
    return f"{location} cannot be used: {cause[:1].lower()}{cause[1:]}."


def _read_toml(path: Path) -> dict[str, Any]:
    text = re.sub(r"\r\n?", "\n", decode_text(path.read_bytes()))
    try:
        return tomllib.loads(_BACKSLASH_VALUE.sub(_escape_backslashes, text))
    except tomllib.TOMLDecodeError as error:
        remedy = 'Write each line as name = 12 or name = "text", with straight quotes.'
        raise InputError(f"{path} is not TOML: {error}. {remedy}") from None


def _escape_backslashes(match: re.Match[str]) -> str:
    is_escaped = "\\" not in _VALID_ESCAPE.sub("", match[2])
    return match[0] if is_escaped else match[1] + '"' + match[2].replace("\\", "\\\\") + '"'


def _normalize_keys(
    table: dict[str, Any], model: type[BaseModel], path: Path, parent_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Return `table` keyed by the field names of `model`. `parent_keys` are invalid in this section."""
    fields = list(model.model_fields)
    settings: dict[str, Any] = {}
    for name, value in table.items():
        key = re.sub(r"[-\s]+", "_", name.strip("- ").lower())
        if key in parent_keys:
            raise InputError(f"{path}: {name!r} stands in a [section]. Move it to the top of the file.")
        if key not in fields:
            choices = ", ".join(difflib.get_close_matches(key, fields, 1) or fields).replace("_", "-")
            raise InputError(f"{path}: {name!r} is not a setting. Remove it, or use {choices}.")
        if key in settings:
            raise InputError(f"{path} sets {name!r} twice. Remove one.")
        section = model.model_fields[key].annotation
        if isinstance(value, dict) and isinstance(section, type) and issubclass(section, BaseModel):
            value = _normalize_keys(value, section, path, fields)
        settings[key] = value.strip() if isinstance(value, str) else value
    return settings
