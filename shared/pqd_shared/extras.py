"""The `lab` extra: torch, and the other libraries that only research needs."""

from importlib.util import find_spec

from pqd_shared.errors import InputError

LAB_LIBRARIES = ("dpkt", "joblib", "matplotlib", "onnx", "onnxscript", "psutil", "torch")


def get_missing_extra_message(purpose: str, *libraries: str) -> str:
    """Return a message that `purpose` needs the missing `libraries`, or an empty string if none is."""
    missing = [library for library in libraries if find_spec(library) is None]
    remedy = "Install the lab extra: run `pip install '.[lab]'` in the project's directory."
    return f"{purpose} needs {' and '.join(missing)}. {remedy}" if missing else ""


def require_lab_extra(purpose: str, *libraries: str) -> None:
    """Raise `InputError` if any of `libraries` is not installed."""
    if message := get_missing_extra_message(purpose, *libraries):
        raise InputError(message)
