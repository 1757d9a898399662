"""`python -m reslice_operator` runs the operator."""

import uvloop

from reslice_operator import logs
from reslice_operator.backends.kubernetes.operator import run
from reslice_operator.backends.kubernetes.settings import Settings

if __name__ == "__main__":
    settings = Settings()
    logs.configure(settings.log_level)
    uvloop.run(run(settings))  # asyncio's own TLS holds 256 KB for each pod's connection.
