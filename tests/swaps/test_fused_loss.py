"""The fused loss is upstream's loss, and the logits are right whenever they can be read."""

from unittest import mock

import accelerate
import pytest
import torch
from support import DEVICE, launches
from support.models import LLAMA, VOCABULARY, with_lora
from support.steps import a_batch, assert_same_step, step, unpatched_copy

from kernelgraft import apply_kernels, report
from kernelgraft.swaps.loss.lazy_logits import Logits


@pytest.fixture
def model():
    model = LLAMA.build(num_hidden_layers=1)
    apply_kernels(model)
    return model


@pytest.mark.parametrize(
    "extra",
    [
        lambda batch: {"num_items_in_batch": 100},
        lambda batch: {"num_items_in_batch": torch.tensor(100, device=DEVICE)},
        lambda batch: {"shift_labels": batch["labels"].flip(0)},
        lambda batch: {"labels": batch["input_ids"], "ignore_index": ord(" ")},
        lambda batch: {"labels": batch["labels"][:, -5:], "logits_to_keep": 5},
    ],
    ids=["num_items", "num_items-tensor", "shift_labels", "ignore_index", "logits_to_keep"],
)
def test_upstreams_arguments(model, extra):
    batch = a_batch()
    with launches() as launched:
        assert_same_step(model, batch | extra(batch))
    assert launched["cross_entropy"] == 1


def test_a_tuple_for_an_output(model):
    assert_same_step(model, a_batch() | {"return_dict": False}, lambda output: output[0])


def test_a_tied_head():
    model = LLAMA.build(num_hidden_layers=1, tie_word_embeddings=True)
    apply_kernels(model, strict=True)
    assert_same_step(model)


def test_a_head_resized_after_patching(model):
    model.resize_token_embeddings(VOCABULARY + 5, mean_resizing=False)
    with launches() as launched:
        assert_same_step(model)
    assert "cross_entropy" in launched


@pytest.mark.parametrize(("extra", "expected"), [({}, float("nan")), ({"num_items_in_batch": 5}, 0.0)])
def test_every_label_ignored(model, extra, expected):
    batch = a_batch()
    loss, *gradients = step(
        model, batch | {"labels": torch.full_like(batch["labels"], -100)} | extra
    ).values()
    assert loss.item() == pytest.approx(expected, nan_ok=True)
    assert len(gradients) == len(list(model.parameters()))
    assert not any(gradient.any() for gradient in gradients)


def test_looking_at_the_logits_does_not_compute_them(model):
    batch = a_batch()
    with mock.patch.object(Logits, "compute") as compute, torch.autocast(DEVICE, torch.bfloat16):
        output = model(**batch)
        logits = output.logits.float().to(output.loss.device)
        assert (logits.shape, logits.dtype) == ((*batch["labels"].shape, VOCABULARY), torch.float32)
        assert logits.requires_grad
        output.loss.backward()
    compute.assert_not_called()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "objective",
    [
        lambda output: output.logits.logsumexp(-1).mean(),
        lambda output: output.loss + output.logits[:, 1:].square().mean(),
        lambda output: Square.apply(output.logits).mean(),
        lambda output: output.logits.mul_(2).sin().mean(),
        lambda output: torch.cat([output["logits"], output[1]]).sin().mean(),
    ],
    ids=["alone", "beside-the-loss", "own-function", "in-place", "in-a-list"],
)
def test_logits_that_are_read_are_right_and_differentiable(model, objective):
    assert_same_step(model, objective=objective)


@pytest.mark.parametrize("retain_graph", [False, True])
def test_logits_can_be_read_after_backward(model, retain_graph):
    expected, output = unpatched_copy(model)(**a_batch()).logits, model(**a_batch())
    output.loss.backward(retain_graph=retain_graph)
    torch.testing.assert_close(output.logits, expected)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        lambda model: accelerate.cpu_offload(model, execution_device=DEVICE),
    ],
    ids=["compiled", "offloaded"],
)
def test_logits_that_are_no_tensor_can_be_read_too(model, wrap):
    batch = a_batch() | {"use_cache": False}
    expected, logits = unpatched_copy(model)(**batch).logits, wrap(model)(**batch).logits
    torch.compiler.reset()
    assert logits.shape == expected.shape
    assert torch.equal(logits.argmax(-1), expected.argmax(-1))
    torch.testing.assert_close(
        torch.softmax(2 * logits[:, 1:] + 1, -1), torch.softmax(2 * expected[:, 1:], -1)
    )


def test_logits_read_before_backward_stay_readable(model):
    output = model(**a_batch())
    before = output.logits.argmax(-1)
    output.loss.backward()
    assert torch.equal(output.logits.argmax(-1), before)


def test_a_clone_of_the_logits_is_kept(model):
    expected = unpatched_copy(model)(**a_batch()).logits
    output = model(**a_batch())
    kept = output.logits.clone()
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    torch.testing.assert_close(kept, expected)


def test_logits_are_never_stale_even_under_a_fused_optimizer(model):
    model(**a_batch()).loss.backward()
    output = model(**a_batch())
    torch.optim.AdamW(model.parameters(), fused=True).step()
    with pytest.raises(RuntimeError, match=r"has changed.*fused_loss=False"):
        output.logits.sum()


def test_generation_and_inference_mode_return_ordinary_logits(model):
    tokens = a_batch()["input_ids"]
    assert type(model.eval()(tokens, use_cache=True).logits) is torch.Tensor
    with torch.inference_mode():
        assert type(model(tokens, labels=tokens).logits) is torch.Tensor


def hooked(model):
    model.lm_head.register_forward_hook(lambda _, args, output: output / 2)
    return model


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (hooked, "its head has a hook"),
        (lambda model: with_lora(model, target_modules=["lm_head"]), "not a plain Linear"),
    ],
    ids=["hook", "lora"],
)
def test_the_loss_falls_back_and_says_why(model, change, reason):
    model = change(model)
    with pytest.warns(UserWarning, match=reason), launches() as launched:
        assert_same_step(model)
    assert "cross_entropy" not in launched
    assert reason in str(report(model))


@pytest.mark.parametrize("reentrant", [False, True])
def test_two_forwards_before_one_backward_under_checkpointing(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    gradients = []
    for version in (model, unpatched_copy(model)):
        (version(**a_batch(2)).loss + 2 * version(**a_batch(4)).loss).backward()
        gradients.append([parameter.grad for parameter in version.parameters()])
    torch.testing.assert_close(*gradients)
