"""Output and signal handling for the commands. Results go to stdout; logs and errors go to stderr."""

import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from pqd_shared.cli.buffered_output import buffer_standard_streams
from pqd_shared.errors import InputError, PqdError

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]
HttpOption = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="The page's address. Default: a free port on loopback."),
]


def create_app(summary: str) -> typer.Typer:
    # Plain help, because rich's costs more to import than the rest of the start-up.
    typer.core.HAS_RICH = False  # Otherwise some versions still import it, and escape `[required]` for it.
    return typer.Typer(
        help=summary,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def run_app(app: typer.Typer) -> None:
    """Run `app`, converting a `PqdError` or `OSError` into a message and an exit status."""
    # The arrays here are small: idle BLAS threads would only take a core from the monitor or the trainer.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", level=logging.INFO)
    try:
        app()
    except (PqdError, OSError) as error:
        sys.exit(report_error(error))


def report_error(error: PqdError | OSError) -> int:
    """Print `error` to standard error, and return its exit status."""
    if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError | PermissionError):
        error = InputError(f"{error.filename}: {error.strerror}. Check the path and its permissions.")
    print(escape_control_characters(str(error)), file=sys.stderr)
    return error.exit_status if isinstance(error, PqdError) else 1


def escape_control_characters(text: str) -> str:
    """Escape the non-printable characters of untrusted `text`, except newlines."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def print_json(kind: str, fields: Mapping[str, object]) -> None:
    sys.stdout.write(json.dumps({"type": kind, **fields}) + "\n")
    sys.stdout.flush()


def print_result(as_json: bool, kind: str, fields: Mapping[str, object], message: str) -> None:
    if as_json:
        print_json(kind, fields)
    else:
        print(escape_control_characters(message), flush=True)


def print_listening(as_json: bool, url: str) -> None:
    """Print the page's `url`. As text it has its token only on a terminal, since logs have more readers."""
    redacted_url = f"{url.partition('?')[0]} (the `status` command prints the full link)"
    link = url if sys.stdout.isatty() else redacted_url
    print_result(as_json, "listening", {"url": url}, f"Page: {link}")


def print_key_values(**values: object) -> None:
    """Print one aligned line for each of `values` that is not None."""
    width = max(map(len, values))
    for name, value in values.items():
        if value is not None:
            print(f"{name:{width}}  {escape_control_characters(str(value))}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(header), *([escape_control_characters(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = "\n".join("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)
    print(text, flush=True)


def stop_on_signals(on_signal: Callable[[], None] = lambda: None) -> threading.Event:
    """Return an event that SIGINT, SIGTERM or SIGHUP sets, after calling `on_signal`."""
    stop = threading.Event()

    def handle_signal(*_: object) -> None:
        on_signal()
        stop.set()

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # Respect nohup.
            signal.signal(number, handle_signal)
    return stop


def prepare_service() -> threading.Event:
    """Make standard output and error non-blocking, and return an event that a stop signal sets."""
    shutdown = threading.Event()  # Unlike the returned event, it is not set when the service's work ends.
    buffer_standard_streams(shutdown)
    return stop_on_signals(shutdown.set)


def raise_interrupt_on_signals() -> None:
    """Raise `KeyboardInterrupt` on SIGTERM and SIGHUP, so that cleanup handlers stop child processes."""
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[float], None]]:
    """Show a progress bar, and yield a callback that takes the completed fraction."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=False, refresh_per_second=2) as bar:
        task = bar.add_task(description, total=1)
        yield lambda fraction: bar.update(task, completed=fraction)
