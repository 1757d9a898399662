"""Reads a text file however it was saved."""

import codecs
import sys
from pathlib import Path

from reslice_cli import CliError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def display_name(path: str) -> str:
    return "<stdin>" if path == "-" else path


def read_text(path: str, most_bytes: int, *, legacy_encoding: str | None = None) -> str:
    """`-` is standard input. Line ends become `\\n`. `legacy_encoding` is tried for what is not UTF-8."""
    name = display_name(path)
    try:
        with sys.stdin.buffer if path == "-" else Path(path).open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise CliError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > most_bytes:
        raise CliError(f"{name} is larger than {most_bytes >> 20} MiB")
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if legacy_encoding is None:
            line = data[: error.start].count(b"\n") + 1
            raise CliError(f"{name}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
        text = data.decode(legacy_encoding, errors="replace")
    # Files joined with `cat` have a byte order mark at each joint, and DOS tools end one with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").rstrip("\x1a")
