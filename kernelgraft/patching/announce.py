"""Show the report and the summary to a user who has no line of code in which to print them.

The report waits for an optimizer's first step, by when the model has its device, adapters and sharding.
"""

import atexit
import functools
import logging
import os
import sys
import weakref
from typing import Any

import torch
from torch import distributed, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .report import report
from .summary import Summary
from .table import NothingToSwap

logger = logging.getLogger("kernelgraft")


# Each model, and its report from when it was built. A script that never trains may free it before its end.
_waiting: list[tuple[weakref.ref[nn.Module], str]] = []
_shown: set[str] = set()
_summaries: list[Summary] = []


def show(text: str) -> None:
    """Print a report, in place of those that still wait."""
    # Transformers brings it. It writes above a progress bar, and not into its line.
    from tqdm import tqdm

    _waiting.clear()
    if logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
        logger.info(text)
    elif logger.level == logging.NOTSET:
        # Python hides INFO by default, and whoever turned the kernels on should see what that did.
        tqdm.write(text, file=sys.stderr)


def _is_first_rank() -> bool:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    return os.environ.get("RANK", "0") in ("0", "-1")


def _described(model: nn.Module) -> str:
    try:
        return str(report(model))
    except NothingToSwap:
        return f"kernelgraft on {type(model).__name__}: left alone, since no part of it has a kernel here"


def _show_waiting(*_: Any) -> None:
    if torch.compiler.is_compiling() or not _waiting:
        return
    found = [(model(), when_built) for model, when_built in _waiting if _is_first_rank()]
    _waiting.clear()
    alive = [(model, text) for model, text in found if model is not None]
    # A reference or reward model would only repeat or bury the report of the one that learns.
    learning = [(model, text) for model, text in alive if model.training]
    for model, when_built in learning or alive or found:
        if model is not None:
            _summaries.append(Summary(model))
        text = when_built if model is None else _described(model)
        if text not in _shown:
            _shown.add(text)
            show(text)


def _show_at_exit() -> None:
    _show_waiting()
    for text in filter(None, map(str, _summaries)):
        show(text)


@functools.cache
def _install() -> None:
    # A hook on the model would travel with its copies, and stand in the kernels' way.
    register_optimizer_step_post_hook(_show_waiting)
    atexit.register(_show_at_exit)


def show_summary(model: nn.Module) -> None:
    """Print the model's summary, in place of those that the end of the process would show."""
    _summaries.clear()
    if text := str(Summary(model)):
        show(text)


def show_at_first_step(model: nn.Module) -> None:
    """Show the model's report at the first optimizer step, or at exit if there is none."""
    if _is_first_rank():
        _install()
        _waiting.append((weakref.ref(model), _described(model)))
