"""Where the oldest allowed Transformers builds a model otherwise, as told by its code."""

import inspect

import pytest
import transformers
from transformers.models.nemotron import modeling_nemotron
from transformers.models.qwen3_next import modeling_qwen3_next

from support.models import DELTA_MODELS, NEMOTRON

_DELTA_FORWARD = inspect.unwrap(modeling_qwen3_next.Qwen3NextGatedDeltaNet.forward)
HOLDS_HELPERS = "recurrent_gated_delta_rule" in _DELTA_FORWARD.__code__.co_names


def keeps_its_padding(row):
    """Its attention is from before the attention interface, or its linear attention takes no keywords."""
    if row == NEMOTRON:
        return hasattr(modeling_nemotron, "NemotronSdpaAttention")
    return row in DELTA_MODELS and "kwargs" not in inspect.signature(_DELTA_FORWARD).parameters


def skip_if_it_keeps_its_padding(row):
    if keeps_its_padding(row):
        pytest.skip(f"in Transformers {transformers.__version__}, {row} cannot keep documents apart")
