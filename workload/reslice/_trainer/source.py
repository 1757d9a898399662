"""Identifies the user's code. Every new trainer reads it from disk again, so an edit reaches some hosts first."""

import ast
import hashlib
import sys
from contextlib import suppress
from pathlib import Path

from reslice._host.threads import parse

_INSTALLED = {"site-packages", "dist-packages"}


def source_digests() -> dict[str, str]:
    """For the script, and each module that it has imported from its own directory. Comments and layout do not count."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script is None:
        return {}
    home, digests = f"{Path(script).parent}/", {}
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")  # Not `getattr`, which a lazy module would act on.
        if isinstance(file, str) and file.startswith(home) and file.endswith(".py") and not _is_library(name, file):
            with suppress(OSError, SyntaxError):
                code = ast.dump(parse(Path(file).read_bytes())).encode(errors="backslashreplace")
                digests[ascii(file.removeprefix(home))[1:-1]] = hashlib.sha256(code).hexdigest()[:16]
    return digests


def _is_library(name: str, file: str) -> bool:
    package = name.partition(".")[0]
    return package == "reslice" or package in sys.stdlib_module_names or not _INSTALLED.isdisjoint(Path(file).parts)
