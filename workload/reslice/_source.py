"""Identifies the user's code. Every new trainer reads it from disk again, so an edit reaches some hosts first."""

import hashlib
import sys
from contextlib import suppress
from pathlib import Path

_INSTALLED = {"site-packages", "dist-packages"}


def source_digest() -> str | None:
    """A digest of the script, and of the modules that it has imported from its own directory."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script is None:
        return None
    home, digest = f"{Path(script).parent}/", hashlib.sha256()
    for name, module in sorted(sys.modules.copy().items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # Not `getattr`, which a lazy module would act on.
        if isinstance(file, str) and file.startswith(home) and file.endswith(".py") and not _is_library(name, file):
            with suppress(OSError):
                digest.update(Path(file).read_bytes())
    return digest.hexdigest()[:16]


def _is_library(name: str, file: str) -> bool:
    package = name.partition(".")[0]
    return package == "reslice" or package in sys.stdlib_module_names or not _INSTALLED.isdisjoint(Path(file).parts)
