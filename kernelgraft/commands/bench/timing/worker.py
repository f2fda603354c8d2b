"""A process for one task. Whatever becomes of it is a result, and never stops the others."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

KEPT_OUTPUT = 6000
TIMED_OUT = "timed out"


def _serve(pipe: Connection, load: Callable[[], None], folder: str) -> None:
    """Sends dicts of figures, with a None after the imports and another after the task."""
    # Trainer and others write into the current folder.
    os.chdir(folder)
    with open("output", "wb") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    # A crash or a timeout leaves the place where it happened in the output.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    try:
        load()
        pipe.send(None)
        task, arguments = pipe.recv()
        task(pipe.send, *arguments)
    except Exception as error:
        traceback.print_exc()
        pipe.send({"error": f"{type(error).__name__}: {error}"})
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send(None)


class Worker:
    """Imports at once, with `load`, and then waits for its task, so that many can get ready side by side."""

    def __init__(
        self, load: Callable[[], None], start_method: str, scratch: Path, timeout: float | None
    ) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.timeout, self.loaded = timeout, False
        self.found: dict[str, Any] = {}
        self.folder = tempfile.mkdtemp(dir=scratch)
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, load, self.folder))
        self.process.start()
        far_end.close()

    def _listen(self) -> Iterator[None]:
        """Takes in figures until the process has finished a stage, and yields after each."""
        deadline = None if self.timeout is None else time.monotonic() + self.timeout
        try:
            while self.pipe.poll(None if deadline is None else max(deadline - time.monotonic(), 0)):
                if (figures := self.pipe.recv()) is None:
                    return
                self.found |= figures
                yield
            self.found["error"] = f"{TIMED_OUT} after {self.timeout:.0f} s"
            self.process.terminate()
            self.process.join(2)
        except (EOFError, ConnectionError):
            self.process.join(10)
            self.found.setdefault("error", f"the process died with exit code {self.process.exitcode}")

    def wait_for_imports(self) -> None:
        if not self.loaded:
            list(self._listen())
            self.loaded = True

    def run(
        self, task: Callable[..., None], *arguments: Any, keep: Callable[[dict[str, Any]], None] | None = None
    ) -> dict[str, Any]:
        """Run `task`, and return its figures, the end of its output and any "error".

        `keep` sees them grow.
        """
        self.wait_for_imports()
        if "error" not in self.found:
            # If the process has died meanwhile, listening finds out how.
            with contextlib.suppress(ConnectionError):
                self.pipe.send((task, arguments))
            for _ in self._listen():
                if keep:
                    keep(self.found)
        self.stop()
        output = Path(self.folder, "output")
        return self.found | {
            "output": output.read_text(errors="replace")[-KEPT_OUTPUT:] if output.exists() else ""
        }

    def stop(self) -> None:
        """End the process, and with it free the GPU's memory."""
        if not self.pipe.closed:
            self.process.kill()
            self.process.join()
            self.pipe.close()
