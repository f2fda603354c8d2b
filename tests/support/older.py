"""Where the oldest allowed Transformers builds a model otherwise, as told by its code."""

import importlib
import inspect

import pytest
import torch
import transformers
from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1RMSNormGated
from transformers.models.granitemoehybrid.modeling_granitemoehybrid import GraniteMoeHybridModel
from transformers.models.nemotron import modeling_nemotron
from transformers.models.qwen3_next import modeling_qwen3_next

from support.models import DELTA_MODELS, GRANITE_HYBRID, HAS_MAMBA_HELPERS, MAMBA_MODELS, NEMOTRON

_DELTA_FORWARD = inspect.unwrap(modeling_qwen3_next.Qwen3NextGatedDeltaNet.forward)
HOLDS_HELPERS = "recurrent_gated_delta_rule" in _DELTA_FORWARD.__code__.co_names


def skip_if_it_mixes_rows_while_decoding(model):
    """Falcon-H1's norm drops the axis of a single token, and the residual then adds each row to all."""
    x = torch.ones(2, 1, 4)
    has_the_norm = any(isinstance(module, FalconH1RMSNormGated) for module in model.modules())
    if has_the_norm and FalconH1RMSNormGated(4)(x, x).shape != x.shape:
        pytest.skip(f"in Transformers {transformers.__version__}, the unpatched model is no reference")


def attends_across_documents(row):
    """Its softmax attention takes no notice of positions that start again."""
    return row == GRANITE_HYBRID and '"position_ids": position_ids' not in inspect.getsource(
        GraniteMoeHybridModel
    )


def picks_query_by_query(model):
    """Its indexer loops over the queries, and calls its norm and RoPE for each."""
    indexers = (module for module in model.modules() if type(module).__name__.endswith("QSAIndexer"))
    return any("query_idx" in inspect.getsource(type(indexer).forward) for indexer in indexers)


def keeps_its_scan(row):
    return row in MAMBA_MODELS and not HAS_MAMBA_HELPERS


def keeps_its_padding(row):
    """Its attention is from before the attention interface, or its mixer cannot be told of documents."""
    if row == NEMOTRON:
        return hasattr(modeling_nemotron, "NemotronSdpaAttention")
    if keeps_its_scan(row):
        return True
    if (name := row.model_type.removesuffix("_text")) in ("gemma4", "modernbert"):
        code = inspect.getsource(importlib.import_module(f"transformers.models.{name}.modeling_{name}"))
        return "ALL_ATTENTION_FUNCTIONS[" in code
    return row in DELTA_MODELS and "kwargs" not in inspect.signature(_DELTA_FORWARD).parameters


def skip_if_it_keeps_its_padding(row):
    if keeps_its_padding(row):
        pytest.skip(f"in Transformers {transformers.__version__}, {row} cannot keep documents apart")
