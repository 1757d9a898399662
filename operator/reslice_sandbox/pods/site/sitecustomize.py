"""Python imports this at start in every training pod of the sandbox."""

from reslice_sandbox.pods.patches import install

install()
