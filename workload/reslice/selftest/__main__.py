import sys

from reslice.selftest._command import main

if __name__ == "__main__":
    sys.exit(main())
