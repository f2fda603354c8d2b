from functools import partial

import pytest
import torch
from support import DEVICE, ON_GPU
from support.accuracy import allowed_error, assert_accurate, evaluate, in_float64, relative_error
from support.ops import Draw
from support.ops.layers import loss_inputs, our_scores, plain_loss, plain_scores
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelgraft import kernels
from kernelgraft.kernels import linear_cross_entropy
from kernelgraft.kernels.ops.loss.api import token_scores
from kernelgraft.kernels.ops.loss.autograd import Speculation
from kernelgraft.kernels.ops.loss.reference import Options


def ones(y, _):
    return torch.ones_like(y)


def flat_inputs(tokens, dtype=torch.float32):
    draw = Draw(dtype)
    return {"x": draw.leaf(tokens, 16), "weight": draw.leaf(40, 16), "target": draw.integers(40, tokens)}


class Calls(TorchDispatchMode):
    """Records each PyTorch op with the shapes of what it returns."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        shapes = [tuple(y.shape) for y in tree_leaves(result) if torch.is_tensor(y) and y.is_floating_point()]
        self.seen += [(func.overloadpacket.__name__, shape) for shape in shapes]
        return result

    @property
    def matmuls(self):
        return [shape for name, shape in self.seen if name in ("mm", "addmm")]


def test_micro_batches_of_3_and_7_targets_equal_one_of_10():
    def accumulated(x, weight, target):
        parts = zip(x.split([3, 7]), target.split([3, 7]), strict=True)
        return sum(linear_cross_entropy(rows, weight, labels, divisor=10) for rows, labels in parts)

    assert_accurate(accumulated, plain_loss, flat_inputs(10))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("logit_scale", [1 / 16, 12.0])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_logit_scale(reduction, logit_scale, dtype):
    options = {"logit_scale": logit_scale, "reduction": reduction}
    inputs = loss_inputs(Draw(dtype), bias=True)
    assert_accurate(partial(linear_cross_entropy, **options), partial(plain_loss, **options), inputs)


@pytest.mark.parametrize("logit_scale", [0, -1, float("inf"), float("nan")])
def test_a_logit_scale_that_is_no_positive_number(logit_scale):
    with pytest.raises(ValueError, match="logit_scale must be positive and finite"):
        linear_cross_entropy(**flat_inputs(4), logit_scale=logit_scale)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_log_sum_exp_in_place_of_the_loss(dtype):
    def ours(x, weight, target):
        return token_scores(x, weight, target, None, Options(-100, log_sum_exp=True), (), None).loss

    def plain(x, weight, target):
        logits = x @ weight.T
        return logits.to(torch.promote_types(x.dtype, torch.float32)).logsumexp(-1)

    assert_accurate(ours, plain, flat_inputs(10, dtype))


def test_per_token_weights():
    inputs = flat_inputs(3)
    ours, plain = partial(linear_cross_entropy, reduction="none"), partial(plain_loss, reduction="none")
    assert_accurate(ours, plain, inputs, lambda y, _: torch.arange(3).to(y))


@pytest.mark.slow
def test_float16_keeps_small_probabilities_until_the_loss_scale_arrives():
    # Fewer tokens on a CPU, whose float16 matmul is slow; 1 / (32768 · 1100) still underflows.
    tokens = 2048 if ON_GPU else 1100
    draw = Draw(torch.float16)
    inputs = {
        "x": draw.leaf(tokens, 4, shift=1.0),
        "weight": draw.leaf(32768, 4, scale=1e-3),
        "target": torch.zeros(tokens, dtype=torch.long, device=DEVICE),
    }

    def scaled(y, _):
        return torch.full_like(y, 65536.0)

    ours = evaluate(linear_cross_entropy, inputs, scaled)["gradient of weight"]
    truth = evaluate(plain_loss, in_float64(inputs), scaled)["gradient of weight"]
    assert relative_error(ours[1:], truth[1:]) < torch.finfo(torch.float16).eps


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_parameters_get_float32_gradients_under_autocast(dtype):
    inputs = loss_inputs(Draw(), bias=True)
    truth = evaluate(plain_loss, in_float64(inputs))
    ours, plain = (
        evaluate(torch.autocast(DEVICE, dtype)(f), inputs) for f in (linear_cross_entropy, plain_loss)
    )
    for name, exact in truth.items():
        assert ours[name].dtype == torch.float32
        allowed = allowed_error(relative_error(plain[name], exact), torch.float32)
        assert relative_error(ours[name], exact) <= allowed, name


@pytest.mark.slow
def test_512_identical_chunks_do_not_drift():
    one = flat_inputs(2, torch.bfloat16)
    many = one | {"x": one["x"].detach().repeat(512, 1), "target": one["target"].repeat(512)}
    loss = partial(linear_cross_entropy, reduction="sum", chunk_size=2)
    single, summed = (evaluate(loss, inputs, ones)["gradient of weight"] for inputs in (one, many))
    assert relative_error(summed, 512 * single.double()) < torch.finfo(torch.bfloat16).eps / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("divisor", "expected"), [(None, float("nan")), (5, 0.0)])
def test_every_label_ignored(divisor, expected, dtype):
    inputs = loss_inputs(Draw(dtype), bias=True)
    inputs["target"].fill_(-100)
    loss, *gradients = evaluate(partial(linear_cross_entropy, divisor=divisor), inputs, ones).values()
    assert loss.item() == pytest.approx(expected, nan_ok=True)
    assert len(gradients) == 3
    assert not any(gradient.any() for gradient in gradients)


def test_a_few_ignored_labels_stay_in_the_chunk():
    inputs = flat_inputs(130)
    inputs["target"][5] = -100
    assert_accurate(linear_cross_entropy, plain_loss, inputs)


@pytest.mark.parametrize("label", [40, -1, 2**33])
def test_a_label_out_of_range_is_an_error(label):
    inputs = flat_inputs(4)
    inputs["target"][2] = label
    with pytest.raises(IndexError, match=f"target {label} is outside the vocabulary of 40"):
        linear_cross_entropy(**inputs)


def test_large_logits_and_banned_tokens():
    inputs = flat_inputs(6)
    inputs["x"].data *= 50
    inputs["target"].clamp_(min=20)
    inputs["bias"] = torch.tensor([float("-inf")] * 20 + [0.0] * 20, device=DEVICE)
    assert_accurate(linear_cross_entropy, plain_loss, inputs)


def test_only_a_chunk_of_logits_exists():
    draw = Draw()
    inputs = {"x": draw.leaf(40, 4), "weight": draw.leaf(128, 4), "target": draw.integers(128, 40)}
    with Calls() as calls:
        evaluate(partial(linear_cross_entropy, chunk_size=8), inputs)
    assert max(torch.Size(shape).numel() for _, shape in calls.seen) == 8 * 128


def test_a_frozen_head_and_ignored_tokens_cost_no_matmul():
    inputs = flat_inputs(10)
    inputs["weight"].requires_grad_(False)
    inputs["target"][:7] = -100
    with Calls() as calls:
        evaluate(linear_cross_entropy, inputs)
    assert calls.matmuls == [(3, 40), (3, 16)]


def test_evaluation_makes_no_gradient():
    inputs = flat_inputs(10)
    with torch.no_grad(), Calls() as calls:
        kernels.LinearCrossEntropy()(**inputs)
    assert calls.matmuls == [(10, 40)]


def test_the_module_passes_its_options_on():
    options = {"reduction": "sum", "label_smoothing": 0.2, "softcap": 2.0, "z_loss": 0.1, "ignore_index": 3}
    options["logit_scale"] = 1.5
    inputs = loss_inputs(Draw(), bias=True, ignore_index=3)
    assert_accurate(kernels.LinearCrossEntropy(**options), partial(plain_loss, **options), inputs)


@pytest.mark.parametrize("width", [5, 9000])
def test_all_the_scores(width):
    inputs = loss_inputs(Draw(tokens=5, width=width), bias=True)
    likeliest = torch.nn.functional.linear(inputs["x"], inputs["weight"], inputs["bias"]).argmax(-1)
    inputs["target"][0] = likeliest[0]
    assert_accurate(partial(our_scores, logit_scale=0.7), partial(plain_scores, logit_scale=0.7), inputs)


def test_the_entropy_beside_banned_tokens():
    inputs = flat_inputs(6)
    inputs["target"].clamp_(min=20)
    bias = torch.tensor([float("-inf")] * 20 + [0.0] * 20, device=DEVICE)

    def without_them(x, weight, target):
        return plain_scores(x, weight[20:], target - 20)[:2]

    assert_accurate(lambda **given: our_scores(**given, bias=bias)[:2], without_them, inputs)


def test_the_first_of_equal_logits_is_the_top_one():
    weight = torch.tensor([[0.0], [2.0], [1.0], [2.0]], device=DEVICE)
    target = torch.tensor([0, 1, 2, 3, -100], device=DEVICE)
    assert our_scores(torch.ones(5, 1, device=DEVICE), weight, target)[3].tolist() == [0, 1, 0, 0, 0]


def alike(y, _):
    return torch.full_like(y, 0.3)


def uneven(y, _):
    return torch.arange(len(y)).to(y) - 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("frozen", "gradient", "outputs", "matmuls", "holds"),
    [
        (False, alike, 1, 3, True),
        (False, uneven, 1, 6, False),
        (True, uneven, 1, 2, True),
        (True, alike, 2, 4, False),
    ],
    ids=["alike", "uneven", "frozen-head", "entropy"],
)
def test_gradients_that_are_made_early_are_right_or_made_again(
    frozen, gradient, outputs, matmuls, holds, dtype
):
    inputs = flat_inputs(7, dtype) | {"bias": Draw(dtype).leaf(40)}
    for name in ("weight", "bias"):
        inputs[name].requires_grad_(not frozen)
    speculation = Speculation()

    def ours(**given):
        return our_scores(**given, speculation=speculation)[:outputs]

    assert_accurate(ours, lambda **given: plain_scores(**given)[:outputs], inputs, gradient, roundings=2)
    assert speculation.holds == holds
    speculation.holds = True
    for expected in (matmuls, matmuls if holds else matmuls // 2 + 1):
        with Calls() as calls:
            evaluate(ours, inputs, gradient)
        assert len(calls.matmuls) == expected


def test_early_gradients_serve_one_backward_pass_and_the_next_is_right_too():
    inputs = flat_inputs(7)
    loss = our_scores(**inputs, speculation=Speculation())[0].mean()
    leaves = inputs["x"], inputs["weight"]
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)))
