"""Become the command, in an environment that makes each Python run `startup/sitecustomize.py`."""

import errno
import json
import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

SETTINGS = "KERNELGRAFT_RUN"
STARTUP = str(Path(__file__).resolve().parent / "startup")

# As in a shell.
BAD_USAGE, NOT_EXECUTABLE, NOT_FOUND = 2, 126, 127


def _ignoring_option(command: Sequence[str]) -> str | None:
    """The option, if the command is a Python that is told to pass over PYTHONPATH or `sitecustomize`."""
    if not re.fullmatch(r"python[\d.]*", Path(command[0]).name):
        return None
    words = iter(command[1:])
    for word in words:
        # Single letters may share a dash, up to one that takes a value.
        found = re.fullmatch(r"-([^-cmWX]*)([cmWX]?)(.*)", word)
        if found is None or word == "-":
            break
        if letter := re.search("[EIS]", found[1]):
            return f"-{letter[0]}"
        if found[2] in ("c", "m"):
            break
        if found[2] and not found[3]:
            next(words, None)
    return None


def _failed(message: str, status: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status


def environment(settings: Mapping[str, Any]) -> dict[str, str]:
    inherited = os.environ.get("PYTHONPATH")
    # An empty entry would stand for the current folder.
    others = [entry for entry in inherited.split(os.pathsep) if entry != STARTUP] if inherited else []
    return {**os.environ, SETTINGS: json.dumps(settings), "PYTHONPATH": os.pathsep.join([STARTUP, *others])}


def run(command: Sequence[str], settings: Mapping[str, Any]) -> int:
    """Replace this process with the command. It returns an exit status only if that cannot start."""
    if option := _ignoring_option(command):
        return _failed(f"with {option}, Python would start without the kernels; leave it out", BAD_USAGE)
    # Python ignores these, and the command would inherit that.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(command[0], list(command), environment(settings))
    except (OSError, ValueError) as error:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        cause = getattr(error, "strerror", error)
        hint = f"; try `kernelgraft run python {command[0]}`" if command[0].endswith(".py") else ""
        status = NOT_EXECUTABLE if isinstance(error, OSError) and error.errno != errno.ENOENT else NOT_FOUND
        return _failed(f"cannot run {command[0]!r}: {cause}{hint}", status)
