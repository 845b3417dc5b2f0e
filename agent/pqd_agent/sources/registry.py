"""The grammar of `--source`, and the table of schemes. A value with no scheme is a path."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from pqd_agent.signal_options import SignalOptions
from pqd_agent.sources.demo import DemoSource
from pqd_agent.sources.directory import DirectoryWatcher
from pqd_agent.sources.items import Source, SourceItem
from pqd_agent.sources.pipe import PipeSource
from pqd_agent.sources.process_bus import ProcessBusSource
from pqd_agent.sources.replay import ReplaySource
from pqd_shared.errors import InputError


@dataclass(frozen=True)
class Scheme:
    open_source: Callable[[str, SignalOptions], Source]  # Takes the text after the scheme.
    argument_name: str = ""  # For usage messages; empty if the scheme takes no argument.
    takes_path: bool = False


SCHEMES = {
    "-": Scheme(PipeSource),
    "watch:": Scheme(DirectoryWatcher, "DIR", takes_path=True),
    "sv:": Scheme(ProcessBusSource, "INTERFACE"),
    "demo": Scheme(DemoSource),
}


@dataclass(frozen=True)
class ConfiguredSource:
    """A `Source`, with the value of `--source` and the options that it was opened with."""

    name: str
    options: SignalOptions
    read_items: Callable[[Event], Iterator[SourceItem]]
    phases: int = 3
    triggered: bool = False


def open_source(spec: str, options: SignalOptions) -> ConfiguredSource:
    """Open `spec`, the value of `--source`. Raise InputError for any error that needs no sample to detect."""
    scheme, argument = _parse_spec(spec)
    source = scheme.open_source(argument, options) if scheme else _open_path(spec, options)
    return ConfiguredSource(spec, options, source.read_items, source.phase_count, source.is_triggered)


def resolve_source_path(spec: str, base_directory: Path | str) -> str:
    """Return `spec` with its path, if it has one, resolved against `base_directory`."""
    scheme, argument = _parse_spec(spec)
    if not spec or (scheme and not scheme.takes_path):
        return spec
    return spec.removesuffix(argument) + str(Path(base_directory, Path(argument).expanduser()))


def _parse_spec(spec: str) -> tuple[Scheme | None, str]:
    prefix, colon, argument = spec.partition(":")
    scheme = SCHEMES.get(prefix.lower() + colon)
    return (scheme, argument) if scheme and bool(argument) == bool(colon) else (None, spec)


def _open_path(spec: str, options: SignalOptions) -> Source:
    path = Path(spec).expanduser()
    if path.is_fifo() or path.is_char_device():
        return PipeSource(spec, options)
    if path.is_file():
        return ReplaySource(path, options)
    if path.is_dir():
        raise InputError(f"{spec} is a directory. To import the records in it, use --source watch:{spec}.")
    *usages, last = (prefix + scheme.argument_name for prefix, scheme in SCHEMES.items())
    remedy = f"Give a recording, a named pipe, {', '.join(usages)} or {last}."
    raise InputError(f"--source {spec} is no file or pipe. {remedy}")
