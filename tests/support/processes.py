"""Questions about processes that may vanish while they are asked."""

import psutil


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
