"""The `reslice` command, which also installs as `kubectl reslice`."""


class CliError(Exception):
    """The command cannot go on. The message is shown as it is, with no traceback."""
