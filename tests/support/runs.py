"""Compare a whole run inside another library with the unpatched run in the same library.

Few libraries run in float64. So the yardstick is how far the unpatched run moves when its weights are nudged
by about a rounding, which makes every later rounding fall differently.
"""

import contextlib
import functools
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from kernelgraft import apply_kernels
from support import ON_GPU, launches
from support.models import EXPERTS, LEADS, LLAMA, slow_unless
from support.steps import model_bound
from support.tolerance import assert_within, errors_of
from support.training import arguments, logged_losses

# In units of the dtype's epsilon: `accuracy.nudged` for float32, and one rounding for 16 bits.
NUDGES = {torch.float32: 4, torch.bfloat16: 1 / 4, torch.float16: 1 / 4}
# Training amplifies rounding along one direction, so a run's error is a single random number. It exceeds
# three times the largest of 4 like it once in a hundred runs, and of 8 once in a thousand.
DRAWS = 8
LOSS_KERNELS = ("cross_entropy",)

llama_first = pytest.mark.parametrize("row", [slow_unless(row is LLAMA, row) for row in LEADS], ids=repr)
slow_leads = pytest.mark.parametrize("row", [slow_unless(False, row) for row in LEADS], ids=repr)


def has_experts(row):
    return "num_experts_per_tok" in row.config


@dataclass(frozen=True)
class Version:
    """One of the runs that are compared: patched, unpatched, or unpatched with nudged weights."""

    patched: bool = False
    seed: int | None = None
    precision: torch.dtype = torch.float32

    def __str__(self):
        return "patched" if self.patched else f"unpatched-{self.seed}"

    def build(self, row, shallow=True, **changes):
        if self.precision != torch.float32 and has_experts(row):
            # In 16 bits a router's near-ties flip, unless every token goes to every expert.
            changes["num_experts_per_tok"] = EXPERTS["n_routed_experts"]
        return self.nudged(row.build(**(row.shallow if shallow else {}) | changes))

    def nudged(self, model):
        if self.seed is None:
            return model
        generator = torch.Generator().manual_seed(self.seed)
        size = NUDGES[self.precision] * torch.finfo(self.precision).eps
        for parameter in model.parameters():
            if parameter.is_floating_point():
                noise = torch.randn(parameter.shape, generator=generator).to(parameter.device)
                parameter.data.copy_(parameter.data * (1 + size * noise))
        return model

    def patch(self, model, strict=True, **switches):
        if self.patched:
            apply_kernels(model, strict=strict, **switches)
        return model

    def settings(self, **changes):
        """For Trainer. Clipping would hide a wrong scale, and a small epsilon makes a step of a rounding."""
        own = {"use_kernelgraft": self.patched, "kernelgraft_config": {"strict": True}, "max_steps": 2}
        own |= {"bf16": self.precision == torch.bfloat16, "fp16": self.precision == torch.float16}
        return own | {"max_grad_norm": 0.0, "adam_epsilon": 1e-2, "per_device_train_batch_size": 2} | changes

    def arguments(self, folder, **changes):
        return arguments(folder / str(self), **self.settings(**changes))


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def outcome_of(trainer, part=whole):
    """The logged losses, and Adam's running mean of each gradient, which holds those of every step."""
    if trainer.is_deepspeed_enabled:
        from deepspeed.utils import safe_get_full_optimizer_state

        mean_of = functools.partial(safe_get_full_optimizer_state, optim_state_key="exp_avg")
    else:

        def mean_of(parameter):
            return trainer.optimizer.state.get(parameter, {}).get("exp_avg")

    means = {name: mean_of(p) for name, p in trainer.model.named_parameters() if p.requires_grad}
    gradients = {name: part(mean) for name, mean in means.items() if mean is not None}
    assert any(gradient.any() for gradient in gradients.values())
    return {"losses": torch.tensor(logged_losses(trainer), dtype=torch.float64), **gradients}


# What Transformers itself cannot do, in some of its versions, and the words of its error.
UPSTREAM_FAILURES = {
    ("deepseek_v4", "resume"): "The `mlp_layer_types` entries must be in",
    ("deepseek_v4", "use a static cache"): "KeyError('compressed_sparse_attention')",
    ("deepseek_v4", "run in bfloat16"): "to have the same dtype",
    ("nemotron", "be split"): "it has no plan",
}


@contextlib.contextmanager
def skipped_if_unpatched_fails(row, what):
    """Only the failure that is known for `row` skips. Any other is raised."""
    known = UPSTREAM_FAILURES.get((row.model_type, what))
    try:
        yield
    except Exception as error:
        if known is None or known not in repr(error):
            raise
        pytest.skip(f"the unpatched {row} cannot {what}: {known}")


def unpatched(run, version):
    """ZeRO and DataParallel pack the weights together, which can misalign them for `F.grouped_mm`."""
    grouped_mm = F.grouped_mm

    def aligned(rows, weights, **options):
        return grouped_mm(rows, weights.clone(), **options)

    with mock.patch.object(F, "grouped_mm", aligned) if ON_GPU else contextlib.nullcontext():
        return run(version)


def assert_same_runs(row, run, precision=torch.float32, without=(), backward=True):
    """`run` takes a `Version` and returns tensors by name. All kernels must run but those `without`."""
    with launches() as launched:
        plain = unpatched(run, Version(precision=precision))
    assert not launched
    with launches() as launched:
        found = run(Version(patched=True, precision=precision))
    expected = {*row.forward, *(row.backward if backward else ())}
    assert expected - set(launched) == expected & set(without), f"these ran: {sorted(launched)}"
    assert found.keys() == plain.keys()
    for name, value in plain.items():
        assert value.isfinite().all(), f"the unpatched {name} is not finite"
        assert (found[name].shape, found[name].dtype) == (value.shape, value.dtype), name

    nudged = (Version(seed=seed, precision=precision) for seed in range(DRAWS))
    draws = (errors_of(unpatched(run, version), plain) for version in nudged)
    assert_within(errors_of(found, plain), draws, model_bound, precision, alike=True)


def logprobs_from_logits(model, batch):
    """What `token_logprobs` must give for a batch with labels, written apart from it."""
    labels = batch["labels"]
    logits = model(**{name: x for name, x in batch.items() if name != "labels"}, use_cache=False).logits
    table = logits[:, -labels.shape[1] : -1].float().log_softmax(-1)
    scores = table.gather(2, labels[:, 1:, None].clamp(min=0))[..., 0] * (labels[:, 1:] != -100)
    return torch.cat((torch.zeros_like(scores[:, :1]), scores), 1)


def weighted_sum(logprobs):
    """A loss that gives each token a gradient of its own, of either sign."""
    weights = torch.arange(logprobs.numel(), device=logprobs.device).view_as(logprobs).cos() + 0.5
    return -(logprobs * weights).mean()


def gradients_of(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}
