"""`torch.compile`, and the custom ops by which it calls the kernels."""

import functools
from unittest import mock

import pytest
import torch
from support import DEVICE, ON_GPU
from support.accuracy import evaluate
from support.models import LLAMA, slow_unless, with_lora
from support.ops import OPS, Draw
from support.ops.serving import our_serving, serving_inputs
from support.runs import (
    Version,
    assert_same_runs,
    gradients_of,
    logprobs_from_logits,
    slow_leads,
    weighted_sum,
)
from support.steps import a_batch, step
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from kernelgraft import token_logprobs
from kernelgraft.kernels.ops.experts.routing import route

NAMESPACE = "kernelgraft"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def graph_breaks(model):
    """Why Dynamo ended a graph in one training call: the first line of each reason."""
    torch.compiler.reset()
    counters.clear()
    graphs = []
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)(**a_batch(2))
    assert graphs
    reasons = [*counters["graph_break"], *counters["unimplemented"]]
    return {reason.splitlines()[0] for reason in reasons}, len(graphs)


@pytest.mark.parametrize("first_use", [lambda z: z.argmax(-1), lambda z: z.double()], ids=["made", "cast"])
def test_logits_keep_their_graph_after_a_use_without_gradients(first_use):
    def run(version):
        model = version.patch(version.build(LLAMA))
        output = torch.compile(model, backend="eager")(**a_batch(2))
        with torch.no_grad():
            constant = first_use(output.logits)
        assert not (constant * 1).requires_grad
        (output.loss + output.logits.square().mean()).backward()
        return gradients_of(model)

    assert_same_runs(LLAMA, run)


@slow_leads
@pytest.mark.parametrize("lora", [False, True], ids=["bare", "lora-checkpointing"])
def test_no_graph_break_that_the_unpatched_model_lacks(row, lora):
    def built(version):
        # bfloat16 is the only dtype in which PyTorch can trace a grouped matmul.
        model = version.build(row, shallow=False, dtype=torch.bfloat16, use_cache=False)
        if lora:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return version.patch(with_lora(model) if lora else model)

    reasons, graphs = graph_breaks(built(Version()))
    our_reasons, our_graphs = graph_breaks(built(Version(patched=True)))
    assert our_reasons <= reasons
    assert our_graphs <= graphs


@slow_leads
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.gpu, pytest.mark.longest])]
)
def test_a_compiled_step(row, backend):
    def run(version):
        model = version.patch(version.build(row, use_cache=False))
        if version.patched:
            model.compile(backend=backend)
        return step(model, autocast=torch.bfloat16)

    # The compiler fuses the gate by itself.
    assert_same_runs(row, run, torch.bfloat16, without=("sigmoid_gate",))


@pytest.mark.slow
def test_token_logprobs_of_a_compiled_model():
    def run(version):
        model = version.patch(version.build(LLAMA))
        if version.patched:
            compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
            token_logprobs(compiled, a_batch())
            with torch.compiler.set_stance("fail_on_recompile"):
                logprobs = token_logprobs(compiled, a_batch())
        else:
            logprobs = logprobs_from_logits(model, a_batch())
        weighted_sum(logprobs).backward()
        return {"logprobs": logprobs.detach(), **gradients_of(model)}

    assert_same_runs(LLAMA, run)


class CustomOpCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == NAMESPACE:
            self.calls.append((func, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))))
        return func(*args, **kwargs or {})


def a_row(op, draw):
    return functools.partial(evaluate, op.ours, op.inputs(draw))


def serving(draw, residual, **options):
    return functools.partial(our_serving, **serving_inputs(draw, residual), output_scale=0.5, **options)


# Each makes inputs, and returns the work to do on them. The forward-only forms are no rows of the table.
USES = {op.name: functools.partial(a_row, op) for op in OPS if op.compiles} | {
    "serving": functools.partial(serving, residual=False),
    "serving-in-place": functools.partial(serving, residual=True, update_residual=True),
    "routing-in-decoding": lambda _: functools.partial(
        route, "experts", torch.ones(5, 2, device=DEVICE).long(), 4, True
    ),
}


@functools.cache
def calls_of(name):
    """The custom ops that a use calls under the compiler, forward and backward."""
    work = USES[name](Draw(torch.bfloat16 if ON_GPU else torch.float32, tokens=5))
    with mock.patch("torch.compiler.is_compiling", return_value=True), CustomOpCalls() as seen:
        work()
    return seen.calls


@pytest.mark.parametrize("name", [slow_unless(name == "loss", name) for name in USES])
def test_opcheck(name):
    assert calls_of(name)
    checked = set()
    for func, args, kwargs in calls_of(name):
        form = func, tuple(value is None for value in args)
        if form not in checked:
            checked.add(form)
            assert set(torch.library.opcheck(func, args, kwargs).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_opcheck_reaches_every_custom_op():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith(f"{NAMESPACE}::")}
    assert {func.name() for name in USES for func, *_ in calls_of(name)} == registered
