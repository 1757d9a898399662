"""Reads a text file however it was saved."""

import sys
from pathlib import Path

from reslice_cli import CliError

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def display_name(path: str) -> str:
    return "<stdin>" if path == "-" else path


def read_text(path: str, max_bytes: int, *, default_encoding: str = "utf-8") -> str:
    """Reads a file, or standard input for `-`, and turns its line ends into `\\n`.

    Text that is not recognizably Unicode is taken to be in `default_encoding`.
    """
    name = display_name(path)
    try:
        with sys.stdin.buffer if path == "-" else Path(path).open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise CliError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise CliError(f"{name} is larger than {max_bytes >> 20} MiB")
    text = _decode(name, data, default_encoding)
    # Files joined with `cat` have a byte order mark at each joint, and DOS tools end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").rstrip("\x1a")


def _decode(name: str, data: bytes, default_encoding: str) -> str:
    import chardet  # Imported late, so that commands that read no file start sooner.

    encoding = chardet.detect(
        data.replace(b"\x1a", b" "),  # One Ctrl-Z would make a short file look like binary data.
        max_bytes=len(data) + 1,  # The only character that is not ASCII may be on the last line.
        include_encodings=(*_UNICODE, default_encoding),
        no_match_encoding=default_encoding,
    )["encoding"]
    if encoding is None:
        raise CliError(f"{name} is not a text file; save it as UTF-8 text")
    try:
        # Windows-1252 leaves five bytes undefined, and a title in another code page may hold them.
        return data.decode(encoding, errors="strict" if default_encoding in _UNICODE else "replace")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise CliError(f"{name}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
