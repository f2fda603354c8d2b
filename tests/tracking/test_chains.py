"""Chains of tensor ops on a patched model's outputs give the unpatched model's values and gradients."""

import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE
from support.graphs import dropped
from support.models import QWEN3_MOE
from support.steps import batch_of, unpatched_copy

import kernelgraft
from kernelgraft.graft.records import record_of
from kernelgraft.kernels.runtime.device import reference_only
from kernelgraft.step.state import state_of
from kernelgraft.tracking.buffers import Recipe
from kernelgraft.tracking.tensor import exact_values, track

BATCHES = [("111111110", "111000000", "111110000"), ("000011111", "111111111", "001111100")]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient + gradient.abs() * ctx.saved_tensors[0].mean()


class Straight(torch.autograd.Function):
    """Its backward pass has nothing to do with its forward pass."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.formula = backward
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.formula(gradient), None, None


def hidden_padding(x, c):
    return x.masked_fill(~c.mask[..., None], 0.3)


def written(write):
    """The op works in place on a copy, or on a view of it."""

    def op(x, c):
        x = x.clone()
        write(x, c)
        return x

    return op


def hooked(hook):
    def op(x, c):
        if x.requires_grad:
            x.register_hook(hook)
        return x

    return op


def weight_for(x):
    return torch.linspace(-1, 1, x.shape[-1] * 5, device=DEVICE).view(5, -1).cos()


def targets_for(x, c):
    return c.tokens % x.shape[-1]


# Each takes and returns [rows, width, features]. `c` has the batch's `mask` and `tokens`.
OPS = {
    "scale": lambda x, c: x * 0.7 / 2,
    "tanh": lambda x, c: x.tanh(),
    "negate": lambda x, c: -x,
    "square": lambda x, c: x * x / 4,
    "cast": lambda x, c: x.double().float(),
    "contiguous": lambda x, c: x.transpose(0, 1).contiguous().transpose(0, 1),
    "transposed": lambda x, c: x.transpose(1, 2).clone().sin().transpose(1, 2),
    "flat": lambda x, c: x.reshape(-1).cos().view(x.shape),
    "softmax": lambda x, c: x.softmax(-1),
    "log_softmax": lambda x, c: x.log_softmax(-1),
    "softmax over tokens": lambda x, c: x.softmax(1),
    "layer_norm": lambda x, c: F.layer_norm(F.pad(x, (0, 2), value=1.0), (x.shape[-1] + 2,)),
    "linear": lambda x, c: F.linear(x, weight_for(x)),
    "features": lambda x, c: x[..., : max(2, x.shape[-1] // 2)],
    "later features": lambda x, c: x[..., x.shape[-1] // 2 :],
    "cat": lambda x, c: torch.cat([x, x.cos()], -1),
    "rows again": lambda x, c: torch.cat([x[1:], x[:1]]),
    "each row": lambda x, c: torch.stack([row.sin() for row in x]),
    "shift": lambda x, c: F.pad(x[:, :-1], (0, 0, 1, 0)),
    "roll": lambda x, c: x.roll(1, 1),
    "flip": lambda x, c: x.flip(1),
    "cumsum": lambda x, c: x.cumsum(1) / 4,
    "rows mixed": lambda x, c: x - x.mean(0, keepdim=True) / 2,
    "tokens mixed": lambda x, c: (x @ x.mT).tanh(),
    "mask": lambda x, c: x * c.mask[..., None],
    "mask off by one": lambda x, c: x * c.mask.roll(1, 1)[..., None],
    "masked_fill": lambda x, c: x.masked_fill(~c.mask[..., None], 0.5),
    "where": lambda x, c: torch.where(c.mask[..., None], x, x.detach().abs()),
    "gate": lambda x, c: x * (c.gate * c.mask)[..., None],
    "gather": lambda x, c: x.gather(-1, targets_for(x, c)[..., None]),
    "gather tokens": lambda x, c: x.gather(1, (c.tokens % x.shape[1])[..., None].expand_as(x)),
    "index": lambda x, c: x[:, [0, 0, 1, 2, 2, 3, 8, 4, 1]],
    "logsumexp": lambda x, c: x.logsumexp(-1, keepdim=True),
    "sum": lambda x, c: x.sum(-1, keepdim=True) / x.shape[-1],
    "topk": lambda x, c: x.topk(1).values,
    "token losses": lambda x, c: F.cross_entropy(x.mT, targets_for(x, c), reduction="none")[..., None],
    "detach": lambda x, c: x + x.detach().sin(),
    "autograd function": lambda x, c: Doubled.apply(x),
    "gradient reversal": lambda x, c: Straight.apply(x, lambda y: y.view_as(y), torch.neg),
    "gradient that is added": lambda x, c: Straight.apply(x, lambda y: y.view_as(y), lambda dy: dy + 0.01),
    "straight through a mask": lambda x, c: Straight.apply(x, lambda y: hidden_padding(y, c), torch.clone),
    "gated, then straight through": lambda x, c: Straight.apply(
        x.detach() * c.gate[..., None], lambda y: hidden_padding(y, c), torch.clone
    ),
    "masked_fill_ of its data": written(lambda x, c: x.data.masked_fill_(~c.mask[..., None], 0)),
    "setitem under no_grad": written(torch.no_grad()(lambda x, c: x.__setitem__(~c.mask, 1.0))),
    "detached": lambda x, c: x.detach(),
    "a new leaf": lambda x, c: x.detach().requires_grad_(),
    "under no_grad": torch.no_grad()(lambda x, c: x * 2),
    "mul_ under no_grad": written(torch.no_grad()(lambda x, c: x.mul_(0.5))),
    "mul_ of its data": written(lambda x, c: x.data.mul_(0.5)),
    "mul_ of a whole view": written(lambda x, c: x.flatten(0, 1).mul_(0.5)),
    "hook": hooked(lambda gradient: gradient.tanh() * 2),
    "hook that adds": hooked(lambda gradient: gradient + 0.01),
    "mul_": written(lambda x, c: x.mul_(0.5)),
    "masked_fill_": written(lambda x, c: x.masked_fill_(~c.mask[..., None], 0)),
    "through a view": written(lambda x, c: x[:, 2:].add_(x[:, :-2].clone())),
    "setitem": written(lambda x, c: x.__setitem__(~c.mask, 1.0)),
    "one feature": written(lambda x, c: x[..., 0].zero_()),
    "new data": written(lambda x, c: setattr(x, "data", x.data.tanh())),
    "plain data": written(lambda x, c: setattr(x, "data", torch.ones(x.shape, device=DEVICE))),
    "into a plain tensor": lambda x, c: torch.ones(x.shape, device=DEVICE).add_(x),
}
ENDS = {
    "all": lambda x, c: x.sin().mean(),
    "masked sum": lambda x, c: (x.sin() * c.mask[..., None]).sum() / c.mask.sum(),
    "selected": lambda x, c: x[c.mask].sin().mean(),
    "masked_select": lambda x, c: x.masked_select(c.mask[..., None]).sin().mean(),
    "pooled by matmul": lambda x, c: (c.mask[:, None].float() @ x).sin().mean(),
    "one token": lambda x, c: x[torch.arange(len(x)), c.mask.float().argmax(1)].sin().mean(),
    "last column": lambda x, c: x[:, -1].sin().mean(),
    "cross_entropy": lambda x, c: F.cross_entropy(
        x.flatten(0, 1), targets_for(x, c).masked_fill(~c.mask, -100).flatten(), label_smoothing=0.1
    ),
    "unmasked cross_entropy": lambda x, c: F.cross_entropy(x.flatten(0, 1), targets_for(x, c).flatten()),
    "log-probabilities": lambda x, c: (
        x.log_softmax(-1).gather(2, targets_for(x, c)[..., None])[c.mask].mean()
    ),
    "z-loss": lambda x, c: (x.logsumexp(-1) + x.mean(-1))[c.mask].square().mean(),
    "tolist": lambda x, c: x[c.mask].sin().mean() * torch.tensor(x.tolist()).sin().mean().item(),
}
SOURCES = {
    "logits": lambda output: output.logits,
    "last hidden state": lambda output: output.hidden_states[-1],
    "first hidden state": lambda output: output.hidden_states[0],
    "hidden state": lambda output: output.hidden_states[1],
    "router logits": lambda output: output.router_logits[0].view(3, 9, -1),
}


@functools.cache
def models():
    model = QWEN3_MOE.build(mlp_only_layers=[], use_cache=False)
    kernelgraft.apply_kernels(model, cuda_graphs=False)
    return model, unpatched_copy(model)


def run(model, rows, with_labels, terms):
    batch = batch_of(*rows)
    mask = batch["attention_mask"].bool()
    gate = torch.ones(mask.shape, device=DEVICE, requires_grad=True)
    context = SimpleNamespace(mask=mask, tokens=batch["input_ids"], gate=gate)
    batch = batch if with_labels else batch | {"labels": None}
    output = model(**batch, output_hidden_states=True, output_router_logits=True)
    # Every term may be detached.
    loss, values = (output.loss if with_labels else 0) + 0 * gate.sum(), []
    for source, ops, end in terms:
        values.append(functools.reduce(lambda x, op: OPS[op](x, context), ops, SOURCES[source](output)))
        loss = loss + ENDS[end](values[-1], context)
    model.zero_grad()
    loss.backward()
    gradients = [p.grad if p.grad is not None else torch.zeros_like(p) for p in (*model.parameters(), gate)]
    # Last, since this reads the padding.
    return [loss, *gradients, *(torch.tensor(x.tolist()) for x in values)]


def assert_same(rows, with_labels, terms):
    model, plain = models()
    record_of(model.model).step = None
    with reference_only():
        actual, expected = run(model, rows, with_labels, terms), run(plain, rows, with_labels, terms)
    assert dropped(model)
    floor = 1e-2 * max(x.norm() for x in expected[1 : -len(terms)]) + 1e-3
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        assert got.shape == want.shape and (got - want).norm() <= 1e-3 * max(want.norm(), floor), index


TERM = st.tuples(
    *(
        st.sampled_from(list(SOURCES)),
        st.lists(st.sampled_from(list(OPS)), max_size=4),
        st.sampled_from(list(ENDS)),
    )
)


@settings(max_examples=200)
@given(st.sampled_from(BATCHES), st.booleans(), st.lists(TERM, min_size=1, max_size=2))
def test_any_chain(rows, with_labels, terms):
    assert_same(rows, with_labels, terms)


@pytest.mark.parametrize("source", ["logits", "hidden state"])
@pytest.mark.parametrize("op", OPS)
def test_each_op(op, source):
    fused = ("cross_entropy", "log-probabilities", "z-loss") * (source == "logits")
    for end in ("all", "selected", *fused):
        assert_same(BATCHES[0], False, [(source, [op], end)])


@pytest.mark.parametrize("source", ["logits", "last hidden state"])
def test_a_gradient_that_a_node_hook_sends_to_the_padding_is_refused(source):
    (model, _), batch = models(), batch_of(*BATCHES[0])
    record_of(model.model).step = None
    with reference_only():
        x = SOURCES[source](model(**batch, output_hidden_states=True)).sin()
        x.grad_fn.register_prehook(lambda gradients: (gradients[0] + 1,))
        with pytest.raises(RuntimeError, match="unpad=False"):
            x[batch["attention_mask"].bool()].sum().backward()


def tracked_and_plain():
    x, padding = torch.arange(128.0, device=DEVICE).view(2, 64), torch.tensor([[False], [True]])
    return track(x.masked_fill(padding.to(DEVICE), 0), padding, Recipe(lambda: [x.flatten()])), x.clone()


RARE_OPS = {
    "dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "dropout, off": lambda x: torch.native_dropout(x, 0.5, False)[0],
    "dropout, by default": lambda x: torch.native_dropout(x, 0.5, None)[0],
    "resize_": lambda x: x.resize_(32, 4),
    "set_": lambda x: x.set_(x.new_ones(3)),
    "data of another dtype": lambda x: setattr(x, "data", x.data.double().T) or x,
    "an out of another shape": lambda x: torch.add(x.new_ones(3), 1, out=x[:0]),
    "addbmm_, which resizes": lambda x: x[1:].addbmm_(x.new_ones(1, 3, 2), x.new_ones(1, 2, 64)),
    "gather nothing": lambda x: x.gather(0, x.new_zeros(0, dtype=torch.long)),
    "the constructor": torch.Tensor,
}


@pytest.mark.parametrize("op", RARE_OPS)
def test_rare_ops(op):
    results = []
    for x in tracked_and_plain():
        torch.manual_seed(0)
        results.append(exact_values(RARE_OPS[op](x)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU build cannot refuse a tensor's memory")
def test_a_plain_tensor_cannot_take_a_tracked_ones_memory():
    (tracked, plain), taker = tracked_and_plain(), torch.ones(1, device=DEVICE)
    with pytest.raises(RuntimeError, match="unpad=False"):
        taker.data = tracked
        taker.sum()
    taker.data = torch.empty_like(tracked).copy_(tracked)
    assert torch.equal(taker, plain)


TOKEN_WISE = ["scale", "tanh", "cast", "contiguous", "transposed", "softmax", "layer_norm", "linear", "cat"]
TOKEN_WISE += [
    "each row",
    "where",
    "gather",
    "logsumexp",
    "topk",
    "token losses",
    "mul_",
    "one feature",
    "hook",
]


@pytest.mark.parametrize("source", ["logits", "last hidden state"])
@pytest.mark.parametrize("end", ["masked sum", "selected", "masked_select", "pooled by matmul", "one token"])
def test_masked_results_of_token_wise_ops_need_no_second_run(end, source):
    (model, _), batch = models(), batch_of(*BATCHES[0])
    record_of(model.model).step = None
    context = SimpleNamespace(mask=batch["attention_mask"].bool(), tokens=batch["input_ids"])
    with reference_only():
        for op in TOKEN_WISE:
            x = SOURCES[source](model(**batch, output_hidden_states=True))
            ENDS[end](OPS[op](x, context), context).backward()
            assert not state_of(model.model).total("reads"), op
    assert dropped(model)
