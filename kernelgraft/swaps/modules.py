"""What each swap reads of upstream's module. These classes are only annotations, and so specify the swaps.

They derive from `nn.Module`, which a `Protocol` could not.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class NormModule(nn.Module):
    """A norm, with one of the two epsilons. It may lack the weight, and only a LayerNorm has the rest."""

    weight: Tensor
    eps: float
    variance_epsilon: float
    bias: Tensor | None
    normalized_shape: tuple[int, ...]


class ExpertsModule(nn.Module):
    """Experts in Transformers' interface. Without a gate, they have `up_proj` for `gate_up_proj`."""

    config: Any
    has_gate: bool
    has_bias: bool
    is_transposed: bool
    act_fn: nn.Module
    gate_up_proj: Tensor
    down_proj: Tensor


class SinkAttentionModule(nn.Module):
    config: Any
    sinks: Tensor


class DeltaNetModule(nn.Module):
    num_v_heads: int
    head_k_dim: int
    conv_kernel_size: int


class KDAModule(nn.Module):
    head_dim: int
    conv_kernel_size: int


class ForgetGateModule(nn.Module):
    """KDA's decay. It may have a `safe_gate_lower_bound`."""

    f_a_proj: nn.Module
    f_b_proj: nn.Module
    A_log: Tensor
    dt_bias: Tensor
    head_dim: int


class Mamba2Module(nn.Module):
    ssm_state_size: int
    conv_kernel_size: int


class SiteModule(nn.Module):
    """An mHC site, whose swap names its parameters. It has rounds if it has res, and else a magnitude."""

    input_norm: NormModule
    hc_mult: int
    hc_sinkhorn_iters: int
    hc_post_magnitude: float


class CausalLM(nn.Module):
    config: Any
    model: nn.Module
    lm_head: nn.Module
    loss_function: Callable[..., Tensor]
