"""Errors that are shown to users without a traceback. A message names the input, the cause and the remedy."""


class PqdError(Exception):
    """An operation failed for a reason other than invalid input."""

    exit_status = 1


class InputError(PqdError):
    """A file, option or request is invalid."""

    exit_status = 2


class NotFoundError(InputError):
    """No record has the requested name or id. The HTTP server responds with status 404."""
