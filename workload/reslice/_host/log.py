"""The `reslice` logger. It writes to standard error unless the script has set up logging of its own."""

import logging
import sys
from typing import Any

log = logging.getLogger("reslice")


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Under `absl.app`, Orbax logs a hundred lines for each checkpoint."""
    return record.levelno > logging.INFO or "/orbax/" not in record.pathname or log.isEnabledFor(logging.DEBUG)


def ensure_visible(level: str, stream: Any = None) -> None:
    if "absl.logging" in sys.modules:  # Asking for it sooner would make it a logger of the wrong class.
        logging.getLogger("absl").addFilter(_is_worth_showing)
    if log.level == logging.NOTSET:
        log.setLevel(level)
    if not log.hasHandlers():
        handler = logging.StreamHandler(stream)
        handler.setFormatter(logging.Formatter("reslice: %(message)s"))
        log.addHandler(handler)
        log.propagate = False  # absl adds a root handler later, which would print each line again.
