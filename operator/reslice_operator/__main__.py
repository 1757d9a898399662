"""`python -m reslice_operator` runs the operator."""

import uvloop

from reslice_operator import logs
from reslice_operator.kube.operator import run
from reslice_operator.settings import Settings

if __name__ == "__main__":
    settings = Settings()
    logs.configure(settings.log_level)
    uvloop.run(run(settings))  # asyncio's own TLS holds 256 KB for each pod's connection.
