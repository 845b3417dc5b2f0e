"""Encoding detection and line splitting for text files."""

import codecs
import re
from collections.abc import Iterator
from io import BufferedIOBase

from pqd_shared.errors import InputError
from pqd_shared.limits import MAX_LINE_BYTES

_CHUNK_BYTES = 1 << 19  # Hundreds of windows, to amortize the cost of a call.
_SAMPLE_BYTES = 1 << 16  # For encoding detection; covers the title and header rows.
# Those of Windows and recorders. Unrestricted, the detector picks rare encodings for short text.
_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "cp1251", "cp866", "gb18030", "cp932"]
# A unit may be a file's only text outside ASCII: too little for statistics, and wrong by 1,000 if misread.
_ENCODINGS_BY_UNIT = {
    re.compile(rb'[ ,;/_(\["\t](?:%b)[ ,;/)\]"\t\r\n]' % unit): encoding
    for unit, encoding in {rb"[\xea\xca]?\xc2": "cp1251", rb"\xb5s": "cp1252"}.items()  # Cyrillic (k)V; us.
}
_PADDING = re.compile(r"(?<!\0)\0++(?=[,;\t\r\n\"]|$)")  # NULs after a cell, or in a preallocated file.


def decode_text(content: bytes) -> str:
    return content.decode(_detect_encoding(content), "replace").removeprefix("\ufeff")


def iter_line_chunks(stream: BufferedIOBase, name: str) -> Iterator[str]:
    """Yield the text of `stream` in chunks of complete lines, without blocking for a full chunk."""
    chunk = b""
    while b"\n" not in chunk and len(chunk) < _SAMPLE_BYTES and (more := stream.read1(_CHUNK_BYTES)):
        chunk += more
    end = chunk.rfind(b"\n", 0, _SAMPLE_BYTES)
    sample = chunk[: end + end % 2] if end > 0 else chunk[:_SAMPLE_BYTES]  # Whole characters, in UTF-16 too.
    decoder = codecs.getincrementaldecoder(_detect_encoding(sample))("replace")
    remainder = ""
    while chunk:
        text = (remainder + decoder.decode(chunk)).replace("\ufeff", "")
        if "\0" in text and "\0" in (text := _PADDING.sub("", text)):
            raise InputError(f"{name} is not text, nor any other format that is read. Save it as CSV.")
        lines, line_end, remainder = text.rpartition("\n" if "\n" in text or text.endswith("\r") else "\r")
        first_line = text.partition("\n")[0].partition("\r")[0]  # Any other whole line is within a chunk.
        if max(len(first_line.encode()), len(remainder) - 1) > MAX_LINE_BYTES:
            raise InputError(f"{name} has a line of over {MAX_LINE_BYTES:,} bytes. Save one row per line.")
        if line_end:
            yield lines.removesuffix("\r")
        chunk = stream.read1(_CHUNK_BYTES)
    if last := (remainder + decoder.decode(b"", final=True)).rstrip("\r\x1a"):
        yield last


def split_lines(text: str) -> list[str]:
    """Split at CR and LF only. `str.splitlines` also splits at other control characters."""
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _detect_encoding(sample: bytes) -> str:
    if "\ufffd" not in sample.decode("utf-8", "replace") and b"\0" not in sample:
        return "utf-8"  # The detector can mistake UTF-8 minus signs for a code page.
    for unit, encoding in _ENCODINGS_BY_UNIT.items():
        if b"\0" not in sample and unit.search(sample):
            return encoding
    import charset_normalizer  # Imported lazily: it is rarely needed, and takes 2 MB.

    match = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS).best()
    return match.encoding if match else "cp1252"
