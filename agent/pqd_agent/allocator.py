"""Tunes glibc's allocator for devices with little memory."""

import ctypes
import platform

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8  # From glibc's malloc.h.
_MMAP_THRESHOLD_BYTES = 128 * 1024


def configure_malloc() -> None:
    """Limit malloc to one arena. Call it before any thread starts.

    By default each thread gets its own arena, which never shrinks below its peak size.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
