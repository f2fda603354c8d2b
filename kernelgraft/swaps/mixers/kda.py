"""The swaps for a layer of Kimi delta attention: the delta rule with a decay for each channel."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from ...graft.probe import WIDTH, noise, probe_copy, small_linear
from ...graft.swap import Recognition
from ...kernels.ops.forget_gate import forget_gate
from ...kernels.ops.recurrence.layout import MAX_KEY_SIZE
from ...kernels.runtime.torch_private import children_of
from ..attention.projections import has_projections
from ..leaf import LeafSwap
from .conv import CONVOLUTIONS
from .delta_rule import NAME, apply_rule, apply_rule_next
from .mixer import PROBE_TAPS, MixerSwap, ProbeNorm, small_filters

HEADS, SIZE = 2, 4


class _ProbeGate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return -x[..., : HEADS * SIZE].sigmoid().unflatten(-1, (HEADS, SIZE))


def is_kda(module: nn.Module) -> bool:
    return children_of(module).keys() >= {"conv1d", "forget_gate"} and has_projections(module)


@dataclass(frozen=True)
class KDASwap(MixerSwap):
    name = NAME
    helpers = CONVOLUTIONS | {
        "chunk_kimi_delta_attention": apply_rule,
        "recurrent_kimi_delta_attention": apply_rule_next,
    }
    size_limit = "head_dim", MAX_KEY_SIZE

    def small_copy(self, module: nn.Module) -> nn.Module:
        width = HEADS * SIZE
        outputs = {"q_proj": width, "k_proj": width, "v_proj": width, "b_proj": HEADS, "g_a_proj": SIZE}
        children = {name: small_linear(WIDTH, count) for name, count in outputs.items()}
        children |= {"g_b_proj": small_linear(SIZE, width), "o_proj": small_linear(width, WIDTH)}
        children |= {"conv1d": small_filters(3 * width), "forget_gate": _ProbeGate(), "o_norm": ProbeNorm()}
        small = probe_copy(module, children=children, num_heads=HEADS, head_dim=SIZE, qkv_dim=width)
        vars(small).update(conv_dim=3 * width, conv_kernel_size=PROBE_TAPS)
        return small


class ForgetGateModule(nn.Module):
    """For annotations: KDA's decay. It may have a `safe_gate_lower_bound`."""

    f_a_proj: nn.Module
    f_b_proj: nn.Module
    A_log: Tensor
    dt_bias: Tensor
    head_dim: int


def _log_decay(module: ForgetGateModule, x: Tensor) -> Tensor:
    logits = module.f_b_proj(module.f_a_proj(x))
    rate = module.A_log.float().exp().reshape(-1, 1).expand(-1, module.head_dim).flatten()
    lowest = getattr(module, "safe_gate_lower_bound", None)
    return forget_gate(logits, module.dt_bias, rate, lowest).unflatten(-1, (-1, module.head_dim))


@dataclass(frozen=True)
class ForgetGateSwap(LeafSwap):
    """Computes the decay in one kernel. Upstream takes five float32 passes, and saves three results."""

    switch = "linear_attention"
    kernel = "forget gate"

    def formula(self, module: ForgetGateModule, found: Recognition) -> Callable[..., Tensor]:
        return _log_decay

    def small_copy(self, module: ForgetGateModule) -> nn.Module:
        parameters = {"dt_bias": noise(HEADS * SIZE), "A_log": noise(1, 1, HEADS, 1) / 2}
        children = {"f_a_proj": small_linear(WIDTH, SIZE), "f_b_proj": small_linear(SIZE, HEADS * SIZE)}
        return probe_copy(module, parameters, children, num_heads=HEADS, head_dim=SIZE, qkv_dim=HEADS * SIZE)

    def probe_inputs(self, module: ForgetGateModule) -> tuple[Tensor, ...]:
        return (2 * noise(1, 4, WIDTH),)
