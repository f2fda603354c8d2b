"""Recomputation, selective checkpointing, tracing and `torch.func`, which rerun or rewrite a forward."""

import functools

import pytest
import torch
from support import DEVICE, launches
from support.guards import assert_alike, layer_of, warmed, warns_of_a_fallback
from support.models import DEEPSEEK_V4, LLAMA
from support.runs import gradients_of
from support.steps import a_batch, step
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from kernelgraft import apply_kernels
from kernelgraft.kernels import linear_cross_entropy, rms_norm

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:kernelgraft.* cannot use its kernel")


def hook_on(path):
    return lambda model: layer_of(model).get_submodule(path).register_forward_hook(lambda *_: None)


def checkpointed(row, lora=None, **options):
    models = warmed(row, lora)
    apply_kernels(models[0], strict=False)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False, **options})
    return models


@pytest.mark.parametrize(
    ("row", "watch"),
    [
        (LLAMA, hook_on("mlp.down_proj")),
        (LLAMA, hook_on("mlp.act_fn")),
        (LLAMA, hook_on("self_attn.q_proj")),
        (LLAMA, lambda model: FlopCounterMode(display=False)),
        (DEEPSEEK_V4, hook_on("attn_hc")),
        (DEEPSEEK_V4, hook_on("self_attn")),
    ],
    ids=["down", "activation", "query", "flop-counter", "site", "sinks"],
)
def test_each_recomputation_takes_the_path_of_its_own_forward_pass(row, watch):
    results = []
    for model in checkpointed(row):
        with watch(model):
            watched = model(**a_batch(1)).loss
        (watched + 2 * model(**a_batch(1)).loss).backward()
        results.append(gradients_of(model))
    assert_alike(*results)


def test_a_hook_around_the_backward_pass_alone():
    results = []
    for model in checkpointed(LLAMA, lora={}):
        loss = model(**a_batch(1)).loss
        with hook_on("mlp.down_proj")(model):
            loss.backward()
        results.append(gradients_of(model))
    assert_alike(*results)


def saving(*ops, **options):
    def policy(context, op, *args, **kwargs):
        saved = getattr(op, "overloadpacket", None) in ops
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    return functools.partial(create_selective_checkpoint_contexts, policy, **options)


@pytest.mark.parametrize("lora", [None, {}], ids=["bare", "lora"])
@pytest.mark.parametrize("mutation", [False, True])
def test_selective_checkpointing(lora, mutation):
    contexts = saving(aten.mm, aten.addmm, aten.linear, allow_cache_entry_mutation=mutation)
    with launches() as launched:
        assert_alike(*map(step, checkpointed(LLAMA, lora, context_fn=contexts)))
    LLAMA.assert_kernels_ran(launched)


def test_selective_checkpointing_around_an_op_with_matmuls():
    x, weight = (torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((5, 8), (11, 8)))
    loss = functools.partial(linear_cross_entropy, target=torch.arange(5, device=DEVICE), reduction="none")
    found = checkpoint(
        lambda: loss(x, weight).square(), use_reentrant=False, context_fn=saving(aten.mm, aten.addmm)
    )
    gradients = (torch.autograd.grad(y.sum(), (x, weight)) for y in (found, loss(x, weight).square()))
    torch.testing.assert_close(*gradients)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.mask = model, torch.full((6, 6), -1e9, device=DEVICE).triu(1)[None, None]

    def forward(self, embeddings):
        return self.model(inputs_embeds=embeddings, attention_mask=self.mask).logits


def dual(logits, x, other):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(logits(forward_ad.make_dual(x, other))).tangent


TRANSFORMS = {
    "grad": lambda logits, x, other: torch.func.grad(lambda x: logits(x).square().sum())(x),
    "jvp": lambda logits, x, other: torch.func.jvp(logits, (x,), (other,))[1],
    "forward-ad": dual,
    "jit.trace": lambda logits, x, other: torch.jit.trace(logits, x, check_trace=False)(other),
    "make_fx": lambda logits, x, other: make_fx(logits)(x)(other),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_runs_upstreams_code_with_a_warning(transform):
    model, plain = warmed(lora={}, eager=True)
    inputs = torch.randn(2, 1, 6, 48, device=DEVICE)
    with warns_of_a_fallback():
        found = TRANSFORMS[transform](Logits(model).eval(), *inputs)
    torch.testing.assert_close(found, TRANSFORMS[transform](Logits(plain).eval(), *inputs))


def test_a_trace_of_an_op_holds_its_kernel():
    first, second = torch.randn(2, 3, 8, device=DEVICE)
    traced = make_fx(lambda x: rms_norm(x))(first)
    with launches() as launched:
        torch.testing.assert_close(traced(second), rms_norm(second))
    assert launched["norm_forward"] == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda x: torch.func.grad(lambda x: rms_norm(x).sum())(x),
        lambda x: torch.autograd.grad(rms_norm(x), x, torch.eye(3, device=DEVICE), is_grads_batched=True),
    ],
    ids=["torch.func", "batched-gradients"],
)
def test_an_op_names_the_way_out(use):
    with pytest.raises(RuntimeError, match=r"kernelgraft.*PyTorch's own op"):
        use(torch.randn(3, device=DEVICE, requires_grad=True))
