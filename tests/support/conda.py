"""`python -m tests.support.conda PREFIX PACKAGE...` installs programs for the tests from conda-forge."""

import asyncio
import os
import sys
from pathlib import Path

from reslice_sandbox.tools import download

if __name__ == "__main__":
    asyncio.run(download(Path(sys.argv[1]).absolute(), sys.argv[2:]))
    os._exit(0)  # rattler can crash as the interpreter exits.
