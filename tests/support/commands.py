"""Runs the `reslice` command in this process."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

from reslice_cli.main import main


@dataclass
class Result:
    code: int
    out: str
    err: str


def reslice(*arguments, stdin=b""):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.multiple(sys, argv=["reslice", *map(str, arguments)], stdin=io.TextIOWrapper(io.BytesIO(stdin))),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            if isinstance(stop.code, str):
                return Result(1, out.getvalue(), err.getvalue() + stop.code)
            return Result(stop.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")
