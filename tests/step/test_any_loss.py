"""Any loss and any head drops the padding and replays the layers, and token losses run on the fused op."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import DEVICE, ON_GPU, launches
from support.graphs import codes_of, decoder_of, dropped, replayed
from support.models import LLAMA, NEMOTRON, QWEN3_MOE
from support.older import skip_if_it_keeps_its_padding
from support.steps import Expected, assert_same_step, right_padded, step, unpatched_copy
from support.training import arguments, logged_losses, make_trainer
from transformers.trainer_pt_utils import LabelSmoother

import kernelgraft
from kernelgraft.kernels import linear_cross_entropy
from kernelgraft.step.state import state_of
from kernelgraft.swaps.loss.lazy_logits import Logits
from kernelgraft.tracking import tensor as tracked

LABELS = right_padded()["labels"]
TARGETS, TOKENS = LABELS[:, 1:], right_padded()["input_ids"][:, 1:]
COUNTS, REAL = TARGETS != -100, right_padded()["attention_mask"].bool()


def masked_mean(values):
    return (values * COUNTS).sum() / COUNTS.sum()


def in_place(logits):
    logits = logits[:, :-1].contiguous()
    logits /= 0.7
    return F.cross_entropy(logits.flatten(0, 1), TARGETS.flatten())


def indexed(logits):
    logs = logits[:, :-1][COUNTS].log_softmax(-1)
    return -logs[torch.arange(len(logs)), TARGETS[COUNTS]].mean()


TOKEN_LOSSES = {
    "shifted": lambda z: torch.nn.CrossEntropyLoss()(
        z[..., :-1, :].contiguous().view(-1, z.size(-1)), TARGETS.reshape(-1)
    ),
    "transposed": lambda z: F.cross_entropy(z[:, :-1].transpose(1, 2), TARGETS, reduction="sum") / 30,
    "row by row": lambda z: torch.stack(
        [F.cross_entropy(x[:-1], y) for x, y in zip(z, TARGETS, strict=True)]
    ).mean(),
    "weighted": lambda z: (F.cross_entropy(z[:, :-1].mT, TARGETS, reduction="none") * (TOKENS % 3)).mean(),
    "masked later": lambda z: masked_mean(F.cross_entropy(z[:, :-1].mT, TOKENS, reduction="none")),
    "selected": lambda z: F.cross_entropy(z[:, :-1][COUNTS] / 0.7, TARGETS[COUNTS], label_smoothing=0.1),
    "in place": in_place,
    "nll_loss": lambda z: F.nll_loss(z[:, :-1].log_softmax(-1).flatten(0, 1), TARGETS.flatten()),
    "gather": lambda z: -masked_mean(F.log_softmax(z[:, :-1], -1).gather(2, TOKENS[..., None]).squeeze(2)),
    "take_along_dim": lambda z: (
        -masked_mean(z[:, :-1].log_softmax(2).take_along_dim(TOKENS[..., None], 2)[..., 0])
    ),
    "indexed": indexed,
    "logsumexp": lambda z: masked_mean(
        z[:, :-1].logsumexp(-1) - z[:, :-1].gather(-1, TOKENS[..., None])[..., 0]
    ),
    "z-loss": lambda z: masked_mean(torch.logsumexp(z[:, :-1], dim=-1).square()),
    "mean logit": lambda z: masked_mean(z[:, :-1].mean(-1) + z[:, :-1].log_softmax(-1).mean(-1)),
    "label smoother": lambda z: LabelSmoother()({"logits": z}, LABELS, shift_labels=True),
    "with accuracy": lambda z: (
        F.cross_entropy(z[:, :-1].mT, TARGETS) + 0 * ((z[:, :-1].argmax(-1) == TOKENS) & COUNTS).sum()
    ),
}


def patched(row=LLAMA, **changes):
    model = row.build(**{"num_hidden_layers": 1} | changes)
    kernelgraft.apply_kernels(model, strict=True)
    return model


def without_labels():
    return {name: value for name, value in right_padded().items() if name != "labels"}


def reads(model):
    return state_of(decoder_of(model)).total("reads")


@pytest.mark.parametrize(
    ("lora", "autocast"), [(False, None), (True, torch.bfloat16)], ids=["all weights", "LoRA in bfloat16"]
)
@pytest.mark.parametrize("name", TOKEN_LOSSES)
def test_a_token_loss_runs_on_the_fused_op(name, lora, autocast):
    model, loss = patched(lora=lora), TOKEN_LOSSES[name]
    expected = Expected(model, without_labels(), lambda output: loss(output.logits), autocast)
    with (
        mock.patch.object(Logits, "compute", side_effect=AssertionError),
        # Each would cost the backward pass a host sync.
        mock.patch.object(tracked, "_make_exact_if_reached", side_effect=AssertionError),
        launches() as launched,
    ):
        expected.assert_met_by(model)
    assert launched["cross_entropy"] and dropped(model) == 30 and not reads(model)
    assert not codes_of(model, "fused_loss")


@pytest.mark.parametrize("name", ["shifted", "gather", "logsumexp", "label smoother"])
def test_a_token_loss_after_a_soft_cap(name):
    config = LLAMA.make_config(num_hidden_layers=1).to_diff_dict() | {"final_logit_softcapping": 2.0}
    model = transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**config | {"attn_logit_softcapping": None, "model_type": "gemma2"})
    )
    kernelgraft.apply_kernels(model.to(DEVICE).train())
    expected = Expected(model, without_labels(), lambda output: TOKEN_LOSSES[name](output.logits))
    with mock.patch.object(Logits, "compute", side_effect=AssertionError):
        expected.assert_met_by(model)


def test_label_smoothing_makes_each_row_of_logits_once():
    with launches() as launched:
        step(
            patched(lora=True), without_labels(), lambda output: TOKEN_LOSSES["label smoother"](output.logits)
        )
    assert launched["cross_entropy"] == 1


@pytest.mark.parametrize("name", ["shifted", "nll_loss", "gather", "label smoother"])
def test_a_hook_on_the_logits_sees_and_changes_a_fused_losss_gradient(name):
    def objective(output):
        output.logits.register_hook(lambda gradient: (30 * gradient).tanh())
        return TOKEN_LOSSES[name](output.logits)

    assert_same_step(patched(), without_labels(), objective)


@pytest.mark.parametrize("how", ["detached", "under no_grad"])
@pytest.mark.parametrize("name", TOKEN_LOSSES)
def test_a_loss_of_logits_without_a_graph_is_fused_and_has_no_gradient(name, how):
    model, losses = patched(), []
    for each in (unpatched_copy(model), model):
        with torch.set_grad_enabled(how == "detached"):
            logits = each(**without_labels()).logits
        with launches() as launched:
            losses.append(TOKEN_LOSSES[name](logits.detach() if how == "detached" else logits))
    torch.testing.assert_close(*losses)
    assert launched["cross_entropy"] and not losses[1].requires_grad


def test_a_head_that_was_frozen_during_the_call_gets_no_gradient():
    model = patched()
    model.lm_head.requires_grad_(False)
    logits = model(**without_labels()).logits
    model.lm_head.requires_grad_(True)
    TOKEN_LOSSES["shifted"](logits).backward()
    assert model.lm_head.weight.grad is None


def test_any_other_loss_has_the_logits_made_for_the_real_tokens_alone():
    model, rows, compute = patched(), [], Logits.compute
    teacher = unpatched_copy(patched(initializer_range=0.2))(**without_labels()).logits.detach().softmax(-1)

    def objective(output):
        return F.kl_div(output.logits.log_softmax(-1), teacher.to(output.logits.dtype), reduction="none")[
            REAL
        ].sum()

    expected = Expected(model, without_labels(), objective)
    with mock.patch.object(Logits, "compute", lambda *args: rows.append(args[2].numel()) or compute(*args)):
        expected.assert_met_by(model)
    assert rows == [36] and not reads(model) and codes_of(model, "fused_loss") == {"logits_read"}


def test_a_loss_function_set_on_the_model_is_fused():
    model = patched()
    model.loss_function = lambda logits, **_: TOKEN_LOSSES["weighted"](logits)
    with launches() as launched:
        assert_same_step(model, right_padded())
    assert launched["cross_entropy"] and dropped(model)


def test_the_public_op_takes_a_tracked_hidden_state():
    model = patched()
    hidden = model.model(**without_labels()).last_hidden_state
    loss = linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, TARGETS)
    loss.backward()
    torch.testing.assert_close(loss, unpatched_copy(model)(**right_padded()).loss)
    assert dropped(model) and not reads(model)


def contrastive(pooled):
    pooled = F.normalize(pooled.float(), dim=-1)
    return F.cross_entropy(pooled @ pooled.T * 5, torch.tensor([1, 2, 0], device=DEVICE))


def max_pooled(x):
    x = x.clone()
    x[~REAL[..., None].expand(x.shape)] = -1e9
    return x.max(1).values


POOLINGS = {
    "last token": lambda x: x[torch.arange(3), REAL.sum(1) - 1],
    "gathered": lambda x: x.gather(1, (REAL.sum(1) - 1)[:, None, None].repeat(1, 1, x.shape[-1]))[:, 0],
    "one column": lambda x: x[:, 2],
    "mean": lambda x: (x * REAL[..., None].expand(x.shape).to(x.dtype)).sum(1) / REAL.sum(1, keepdim=True),
    "einsum": lambda x: torch.einsum("bsd,bs->bd", x, REAL.to(x.dtype)),
    "max": max_pooled,
}
HEADS = {
    "classifier": (transformers.AutoModelForSequenceClassification, torch.tensor([0, 1, 1], device=DEVICE)),
    "token classifier": (transformers.AutoModelForTokenClassification, LABELS.where(LABELS < 0, LABELS % 2)),
}


def assert_whole_gain(model, batch, objective, autocast):
    for _ in range(2):
        step(model, batch, objective, autocast)
    Expected(model, batch, objective, autocast).assert_met_in(step(model, batch, objective, autocast))
    assert (dropped(model), replayed(model), reads(model)) == (90, 2, 0)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_an_embedding_model(pooling, with_graphs):
    model = patched(auto=transformers.AutoModel)
    assert_whole_gain(
        model, without_labels(), lambda output: contrastive(POOLINGS[pooling](output[0])), with_graphs
    )


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("row", [LLAMA, NEMOTRON], ids=repr)
def test_a_classifier(row, head, with_graphs):
    skip_if_it_keeps_its_padding(row)
    auto, labels = HEADS[head]
    model = patched(row, auto=auto, classifier_dropout=0.0)
    assert_whole_gain(model, right_padded() | {"labels": labels}, lambda output: output.loss, with_graphs)


def test_a_norm_in_a_head_runs_as_pytorchs_ops_and_reads_no_padding():
    model = LLAMA.build()
    kernelgraft.apply_kernels(model, strict=True)
    plain, batch = unpatched_copy(model), right_padded() | {"labels": None}

    def pooled(each):
        return each.model.norm(each.model(**batch).last_hidden_state)[REAL].sum(0)

    torch.testing.assert_close(pooled(model), pooled(plain), rtol=1e-3, atol=1e-4)
    assert dropped(model) and not state_of(decoder_of(model)).total("reads")
    assert any("tracked_output" in entry.fallback_codes for entry in kernelgraft.report(model).swapped)


def test_a_routers_loss_reads_no_padding():
    model = patched(QWEN3_MOE, output_router_logits=True, mlp_only_layers=[])
    step(model, right_padded())
    assert dropped(model) and not reads(model)


def next_token_loss(output, labels, num_items_in_batch):
    return F.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch


@pytest.mark.parametrize(
    ("settings", "more"),
    [({"label_smoothing_factor": 0.1}, {}), ({}, {"compute_loss_func": next_token_loss})],
    ids=["label smoothing", "compute_loss_func"],
)
def test_trainers_own_ways(settings, more, tmp_path, with_graphs, capsys):
    losses = []
    for flag in (False, True):
        args = arguments(tmp_path, use_kernelgraft=flag, max_steps=4, bf16=ON_GPU, **settings)
        trainer = make_trainer(LLAMA.build(num_hidden_layers=1), args, **more)
        trainer.train()
        losses.append(torch.tensor(logged_losses(trainer)))
    torch.testing.assert_close(*losses, rtol=torch.finfo(with_graphs).eps / 2 if ON_GPU else 1e-5, atol=0)
    *_, summary = capsys.readouterr().err.partition("kernelgraft summary")
    assert "dropped 100% of the padding" in summary and "replayed 75% of 4 steps" in summary
    assert "fell back" not in summary
