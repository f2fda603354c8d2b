"""What `startup/sitecustomize.py` calls in each process, from within the script's imports of Transformers."""

import json
import os
import sys

from ...patching.future import EVERY_MODEL, FuturePatch
from ...patching.table import QUANTIZE_EXPERTS, read_switches
from .command import SETTINGS

_TRAINER = "kernelgraft.trainer.flag"


def patch_new_models() -> None:
    """`apply_kernels()` but for Trainer, whose own import may be the one that is under way."""
    # The script may have taken the variable out, to run without us.
    if SETTINGS in os.environ:
        settings = json.loads(os.environ[SETTINGS])
        strict, quantize_experts = settings.pop("strict"), settings.pop(QUANTIZE_EXPERTS, False)
        FuturePatch(EVERY_MODEL, read_switches(settings), strict, quantize_experts)


def patch_trainer() -> None:
    # Otherwise it is what imports Trainer, and whoever imports it installs it.
    if _TRAINER not in sys.modules:
        from ...trainer import flag as trainer

        trainer.install()
