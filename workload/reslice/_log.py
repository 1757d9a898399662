"""The `reslice` logger. It writes to standard error unless the script has set up logging of its own."""

import logging

log = logging.getLogger("reslice")


def ensure_visible(level: str) -> None:
    if log.level == logging.NOTSET:
        log.setLevel(level)
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("reslice: %(message)s"))
        log.addHandler(handler)
        log.propagate = False  # absl adds a root handler later, which would print each line again.
