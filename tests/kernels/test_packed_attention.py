"""Packed attention: each kind of mask and option, under each launch table."""

import dataclasses
import itertools
from functools import partial

import pytest
import torch
from support import DEVICE, DTYPES, ON_GPU, launches, short_name
from support.accuracy import assert_accurate, evaluate
from support.ops import Draw
from support.ops.attention import documents, plain_attention
from torch.utils.checkpoint import checkpoint

from kernelgraft.kernels.ops.attention.api import has_attention_kernel, packed_attention
from kernelgraft.kernels.ops.attention.layout import listed_tiles
from kernelgraft.kernels.ops.attention.schedule import padded
from kernelgraft.kernels.runtime import device

TOKENS = 300
ORDER = torch.arange(TOKENS)


@pytest.fixture
def small_tiles(monkeypatch):
    """The interpreter takes Hopper's tables, under which a few hundred tokens span several tiles."""
    if device.INTERPRETED and device.assumed is device.INTERPRETER:
        monkeypatch.setattr(device, "assumed", device.nvidia(90, 1, 227 * 1024))


def tree(*nodes):
    """The intervals and positions of nodes in depth-first order, each given as (depth, tokens)."""
    ends = list(itertools.accumulate(length for _, length in nodes))
    last, positions, path = [], [], []
    for at, (depth, length) in enumerate(nodes):
        below = sum(1 for _ in itertools.takewhile(lambda node, own=depth: node[0] > own, nodes[at + 1 :]))
        path = [*path[:depth], length]
        last += [ends[at + below]] * length
        positions += range(sum(path) - length, sum(path))
    return torch.stack((torch.arange(ends[-1]), torch.tensor(last))).int(), torch.tensor(positions).int()


def with_image(start, end):
    seen_by = documents([TOKENS])
    seen_by[0, start:end] = start
    return seen_by


TREE, TREE_POSITIONS = tree((0, 70), (1, 10), (2, 130), (2, 20), (1, 70))
ANY = torch.randint(-20, TOKENS + 20, (2, TOKENS), generator=torch.Generator().manual_seed(0)).int()
MASKS = {
    "causal documents": {"seen_by": documents([200, 1, 1, 98])},
    "two-way documents": {"seen_by": documents([3, 197, 100], causal=False)},
    "chunks": {"seen_by": documents([128, 128, 44])},
    "a causal window": {"seen_by": documents([TOKENS]), "window": 140},
    "a two-way window": {"seen_by": documents([250, 50], causal=False), "window": 30},
    "a window shorter than an image": {"seen_by": with_image(60, 210), "window": 20},
    "a tree": {"seen_by": TREE},
    "a window across a fork": {"seen_by": TREE, "window": 40, "positions": TREE_POSITIONS},
    "any intervals": {"seen_by": ANY},
    "queries that see no key": {"seen_by": torch.stack((ORDER.clamp(min=140), ORDER * 0 + 260)).int()},
}


def inputs_for(mask, dtype=torch.float16, heads=2, key_heads=1, size=16, value_size=None, **options):
    draw, tokens = Draw(dtype), mask["seen_by"].shape[1]
    shapes = {"q": (heads, size), "k": (key_heads, size), "v": (key_heads, value_size or size)}
    moved = {name: x.to(DEVICE) if isinstance(x, torch.Tensor) else x for name, x in mask.items()}
    return {name: draw.leaf(tokens, *shape) for name, shape in shapes.items()} | moved | options


def check(inputs):
    assert_accurate(packed_attention, plain_attention, inputs)


@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else [torch.float16], ids=short_name)
@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask, dtype, small_tiles):
    check(inputs_for(MASKS[mask], dtype))


@pytest.mark.parametrize("mask", MASKS)
def test_the_reference_in_blocks(mask, monkeypatch):
    monkeypatch.setattr("kernelgraft.kernels.ops.attention.reference.REFERENCE_BLOCK", 128)
    with device.reference_only():
        inputs = inputs_for(MASKS[mask], torch.float32, softcap=3.0)
        on_cpu = {name: x.cpu() if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
        check(on_cpu)


@pytest.mark.parametrize(
    ("size", "value_size"),
    [(8, 8), (40, 40), (72, 72), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512)],
)
def test_head_sizes(size, value_size, small_tiles):
    mask = {"seen_by": documents([700, 1, 330] if ON_GPU else [90, 38])}
    check(inputs_for(mask, torch.bfloat16, 4, 1, size, value_size))


@pytest.mark.parametrize(("heads", "key_heads"), [(3, 3), (6, 2), (8, 1)])
@pytest.mark.parametrize("cores", [1, 2, 1000])
def test_groups_however_they_are_split(heads, key_heads, cores, monkeypatch):
    real = device.describe(torch.device(DEVICE))
    monkeypatch.setattr(device, "assumed", dataclasses.replace(real, cores=cores))
    check(inputs_for({"seen_by": documents([20, 9])}, torch.float32, heads, key_heads))


@pytest.mark.parametrize("options", [{"softcap": 1.5}, {"scale": 2.0}, {"scale": -0.5}], ids=repr)
def test_options_with_float32_sinks(options, small_tiles):
    sinks = Draw().leaf(2, shift=2.0)
    check(inputs_for(MASKS["queries that see no key"], sinks=sinks, **options))


def test_keys_that_are_the_values():
    def shared(attention, v, **inputs):
        return attention(k=v, v=v, **inputs)

    inputs = inputs_for({"seen_by": documents([20, 9])})
    del inputs["k"]
    assert_accurate(partial(shared, packed_attention), partial(shared, plain_attention), inputs)


def test_heads_first_views_are_not_copied(monkeypatch):
    inputs = inputs_for({"seen_by": documents([20, 9])}, size=40)
    for name in "qkv":
        inputs[name] = inputs[name].detach().transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    check(inputs)
    contiguous, copied = torch.Tensor.contiguous, []
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda x: copied.append(x.ndim) or contiguous(x))
    assert packed_attention(**inputs).is_contiguous()
    assert 3 not in copied


def test_no_key_at_all_gives_zeros():
    results = evaluate(packed_attention, inputs_for({"seen_by": torch.zeros(2, 9, dtype=torch.int32)}))
    assert not any(x.any() for x in results.values())


@pytest.mark.parametrize("window", [TOKENS, 50])
@pytest.mark.parametrize("mask", ["a tree", "two-way documents"])
def test_the_schedule_lists_only_the_tiles_that_are_seen(mask, window, small_tiles, monkeypatch):
    monkeypatch.setattr("kernelgraft.kernels.ops.attention.passes.CHUNK_KEYS", 128)
    out = packed_attention(**inputs_for(MASKS[mask], window=window))
    (tokens, keys), length = listed_tiles(out.device, out.dtype, 16, 2), padded(TOKENS)
    lists = out.grad_fn.saved_tensors[-1][2 * length :].view(length // tokens, -1)
    first, last = MASKS[mask]["seen_by"]
    seen = (first <= ORDER[:, None]) & (ORDER[:, None] < last) & ((ORDER[:, None] - ORDER).abs() < window)
    seen = torch.nn.functional.pad(seen, (0, length - TOKENS) * 2)
    counts, middle = seen.view(len(lists), tokens, -1, keys).sum((1, 3)), length // keys
    for own, (*entries, n_whole, n_masked) in zip(counts.tolist(), lists.tolist(), strict=True):
        whole, masked = entries[middle - n_whole : middle], entries[middle : middle + n_masked]
        assert whole[::-1] == [at for at, count in enumerate(own) if count == tokens * keys]
        assert masked == [at for at, count in enumerate(own) if 0 < count < tokens * keys]


@pytest.mark.parametrize("size", [64, 96, 128, 256, 512] if ON_GPU else [16])
@pytest.mark.parametrize(("name", "value"), [("q", "nan"), ("k", "nan"), ("v", "nan"), ("v", "inf")])
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_nan_stays_in_its_document(name, value, size, small_tiles):
    inputs = inputs_for({"seen_by": documents([70, 20, 38])}, torch.bfloat16, 4, 1, size)
    clean = plain_attention(*(inputs[own].double() for own in "qkv"), inputs["seen_by"])
    error = (packed_attention(**inputs) - clean).norm()
    inputs[name].data[80, :, 3] = float(value)
    reached = torch.zeros(128, dtype=torch.bool, device=DEVICE)
    reached[80 : 81 if name == "q" else 90] = True
    on_cpu = {own: x.cpu() for own, x in inputs.items()}
    with device.reference_only():
        by_reference = packed_attention(**on_cpu).to(DEVICE)
    for out in (packed_attention(**inputs), by_reference):
        assert out[reached].isnan().all()
        assert (out - clean)[~reached].norm() <= 1.5 * error


def dropped_weights(tokens, heads, dropout, seed=0):
    """What dropout multiplies the weights by, read off with even weights and one-hot values."""
    q = torch.zeros(tokens, heads, tokens, device=DEVICE, dtype=torch.bfloat16)
    v = torch.eye(tokens).to(q)[:, None]
    torch.manual_seed(seed)
    out = packed_attention(q, v, v, documents([tokens], causal=False).to(DEVICE), dropout=dropout)
    return out.transpose(0, 1).float() * tokens


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_dropout_draws_independently(dropout):
    weights, other = (dropped_weights(128, 4, dropout, seed) for seed in (0, 1))
    torch.testing.assert_close(
        weights.unique(), weights.new_tensor([0, 1 / (1 - dropout)]), rtol=2**-8, atol=0
    )
    z, z_other = (((x == 0).double() - dropout) / (dropout * (1 - dropout)) ** 0.5 for x in (weights, other))
    corners = z[:, ::2, ::2] * z[:, 1::2, ::2] * z[:, ::2, 1::2] * z[:, 1::2, 1::2]
    neighbours = [z * z.roll(1, dim) for dim in range(3)]
    for product in (z, z * z_other, (z * z.mT).triu(1), corners, *neighbours):
        assert product.mean().abs() < 5 / product.numel() ** 0.5


def test_dropping_everything_gives_zeros():
    results = evaluate(packed_attention, inputs_for({"seen_by": documents([9])}, dropout=1.0))
    assert not any(x.any() for x in results.values())


@pytest.mark.parametrize("form", ["kernels", "checkpointed", "reference"])
def test_both_passes_and_the_reference_drop_the_same_weights(form, small_tiles, monkeypatch):
    kept = (dropped_weights(128, 2, 0.25) != 0).double() / 0.75
    if form == "reference":
        monkeypatch.setattr("kernelgraft.kernels.ops.attention.api.uses_kernels", lambda *_: False)

    def ours(q, k, v, **others):
        torch.manual_seed(0)
        attend = partial(packed_attention, **others, dropout=0.25)
        return checkpoint(attend, q, k, v, use_reentrant=False) if form == "checkpointed" else attend(q, k, v)

    inputs = inputs_for({"seen_by": documents([100, 28])}, softcap=4.0)
    assert_accurate(ours, partial(plain_attention, kept=kept), inputs)


def test_compiled_with_dynamic_shapes():
    torch.compiler.reset()
    compiled = torch.compile(packed_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (9, 140):
        assert_accurate(compiled, plain_attention, inputs_for({"seen_by": documents([tokens])}, window=5))


def test_heads_that_do_not_fit_the_device_run_the_reference(monkeypatch):
    monkeypatch.setattr(device, "assumed", device.nvidia(86, 84, 99 * 1024))
    assert has_attention_kernel(torch.device(DEVICE), torch.bfloat16, 512)
    assert not has_attention_kernel(torch.device(DEVICE), torch.bfloat16, 513)
    assert not has_attention_kernel(torch.device(DEVICE), torch.float32, 512)
    with launches() as launched:
        check(inputs_for({"seen_by": documents([9])}, torch.float32, size=512))
    assert not launched


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(9, 16)}, ValueError, "three dimensions"),
        ({"k": torch.zeros(8, 1, 16)}, ValueError, "k of shape"),
        ({"k": torch.zeros(9, 3, 16), "v": torch.zeros(9, 3, 16)}, ValueError, "cannot share"),
        ({"v": torch.zeros(9, 1, 17)}, ValueError, "value size"),
        ({"v": torch.zeros(9, 1, 16)}, TypeError, "share a dtype"),
        ({"sinks": torch.zeros(3)}, ValueError, "sinks of shape"),
        ({"seen_by": documents([9]).long()}, TypeError, "seen_by must be"),
        ({"positions": ORDER.int()}, ValueError, "positions of shape"),
        ({"dropout": 1.5}, ValueError, "dropout"),
        ({"window": 0}, ValueError, "window"),
        ({"softcap": -1.0}, ValueError, "softcap"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        packed_attention(**inputs_for({"seen_by": documents([9])}) | change)


@pytest.mark.gpu
def test_a_replay_reads_new_intervals_and_draws_anew():
    inputs = inputs_for(MASKS["causal documents"])
    leaves, dout = [inputs[name] for name in "qkv"], Draw(torch.float16).constant(TOKENS, 2, 16)

    def step(**options):
        out = packed_attention(**inputs, **options)
        return out.detach(), *torch.autograd.grad(out, leaves, dout)

    step(), step(dropout=0.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed, (dropped, *_) = step(), step(dropout=0.5)
    inputs["seen_by"].copy_(TREE)
    graph.replay()
    first = dropped.clone()
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0)
    assert not torch.equal(first, dropped)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    q, v = (torch.randn(2**17 + 256, 128, 128, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))
    results = []
    for tokens in (len(q), 256):
        leaves = [x[-tokens:].detach().requires_grad_() for x in (q, v, v)]
        out = packed_attention(*leaves, documents([256] * (tokens // 256)).to(DEVICE))
        results.append([x[-256:].clone() for x in (out, *torch.autograd.grad(out, leaves, q[-tokens:]))])
    del q, v, leaves, out
    torch.cuda.empty_cache()
    torch.testing.assert_close(*results, rtol=0, atol=0)
