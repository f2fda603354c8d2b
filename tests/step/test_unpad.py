"""A padded batch runs on its real tokens, and gives the unpatched model's loss and gradients."""

import peft
import pytest
import torch
import transformers
from support import DEVICE, ON_GPU, launches
from support.graphs import codes_of, decoder_of, dropped, report_on
from support.models import (
    DEEPSEEK_V4,
    GPT_OSS,
    LEADS,
    LIKE_LLAMA,
    LLAMA,
    MODELS,
    NEMOTRON,
    NEMOTRON_H,
    QWEN3_5,
    QWEN3_MOE,
    QWEN3_NEXT,
    slow_unless,
)
from support.older import keeps_its_padding, skip_if_it_keeps_its_padding
from support.steps import Expected, assert_same_step, batch_of, right_padded, step, unpatched_copy
from support.training import arguments, logged_losses, make_trainer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import kernelgraft
from kernelgraft.step.packing import intervals

MISTRAL, QWEN2, *_ = LIKE_LLAMA
# It scales by the longest position, which in `right_padded` is a padded one.
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10.0}
AUTOCAST = torch.bfloat16 if ON_GPU else None
pytestmark = pytest.mark.usefixtures("ops_in_pytorch")


def patched(row=LLAMA, **changes):
    skip_if_it_keeps_its_padding(row)
    model = row.build(**changes)
    kernelgraft.apply_kernels(model, strict=True)
    return model


def said(model):
    return report_on(model, "unpad")


@pytest.mark.parametrize("row", [slow_unless(row is LLAMA, row) for row in LEADS], ids=repr)
def test_the_kernels_run_on_the_real_tokens(row, with_fast_dots):
    model, widths = patched(row), []
    hook = torch.nn.modules.module.register_module_forward_hook
    with launches() as launched:
        assert_same_step(model, right_padded(), autocast=AUTOCAST)
    row.assert_kernels_ran(launched)
    assert "30 of 66 positions were padding" in said(model)

    def note(module, args, output):
        if module is decoder_of(model).norm:
            widths.append(args[0].shape[:2])

    # The hook is taken for one of `verify`'s, which leave the path as it is.
    note.__module__ = "kernelgraft.test"
    with hook(note):
        model(**right_padded())
    assert widths in ([(1, 36)], [(1, 64)])


@pytest.mark.parametrize("row", MODELS, ids=repr)
def test_every_model_drops_its_padding(row):
    model = patched(row)
    assert_same_step(model, right_padded())
    assert dropped(model) == 30


@pytest.mark.parametrize("row", list(filter(keeps_its_padding, MODELS)), ids=repr)
def test_an_older_form_keeps_its_padding_and_says_so(row):
    model = row.build()
    kernelgraft.apply_kernels(model, strict=True)
    assert_same_step(model, right_padded())
    assert not dropped(model) and codes_of(model, "unpad") == {"module"}


@pytest.mark.parametrize("row", [LLAMA, QWEN3_NEXT], ids=repr)
@pytest.mark.parametrize(
    "rows",
    [("0000011111", "1111111111"), ("0011100000", "0111111110"), ("0000000000", "1111111000")],
    ids="|".join,
)
def test_padding_on_either_side_and_a_row_of_nothing_else(row, rows):
    model = patched(row)
    assert_same_step(model, batch_of(*rows), autocast=AUTOCAST)
    assert dropped(model)


def test_a_window_counts_the_padding_between_tokens():
    model = patched(MISTRAL)
    assert_same_step(model, batch_of("111100000111111", "111110000000000"))
    assert dropped(model) == 15


def test_only_padding_is_left_to_upstream():
    model = patched()
    assert model(**batch_of("0000", "0000")).logits.isfinite().all()
    assert not dropped(model)


def scoring_from_padding():
    batch = batch_of("0000011111", "1111111111")
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def shifted_onto_padding():
    batch = right_padded()
    return batch | {"shift_labels": batch["input_ids"]}


@pytest.mark.parametrize("row", [LLAMA, QWEN3_NEXT, NEMOTRON_H, GPT_OSS], ids=repr)
def test_a_first_token_is_scored_from_the_left_padding_before_it(row):
    model = patched(row)
    for _ in range(3):
        assert_same_step(model, scoring_from_padding())
    assert dropped(model) == 3 * 4 and not codes_of(model, "unpad")


@pytest.mark.parametrize(
    ("batch", "attention"), [(scoring_from_padding, "eager"), (shifted_onto_padding, "sdpa")]
)
def test_a_label_that_is_predicted_from_padding_is_scored_and_the_padding_then_stays(batch, attention):
    model = patched()
    model.set_attn_implementation(attention)
    # In float64, eager attention gives NaN where a query sees no key.
    expected, counts = step(unpatched_copy(model), batch()), []
    for _ in range(2):
        torch.testing.assert_close(step(model, batch()), expected, rtol=1e-3, atol=1e-5)
        counts.append(dropped(model))
    assert counts[0] == counts[1] and codes_of(model, "unpad") == {"padding_read"}


@pytest.mark.parametrize(
    ("row", "batch", "code"),
    [
        (QWEN3_NEXT, lambda: batch_of("111100000111111", "111110000000000"), "padding_side"),
        (DEEPSEEK_V4, lambda: batch_of("0000011111", "1111111111"), "padding_side"),
        (LLAMA, lambda: right_padded() | {"use_cache": True}, "cache"),
        (LLAMA, lambda: right_padded() | {"weights": torch.ones(3, 22)}, "argument"),
    ],
    ids=["hole", "left", "cache", "keyword"],
)
def test_a_batch_that_needs_its_padding_keeps_it(row, batch, code):
    model = patched(row)
    assert_same_step(model, batch())
    assert not dropped(model) and codes_of(model, "unpad") == {code}


@pytest.mark.parametrize(
    ("row", "changes"),
    [
        (MISTRAL, {"sliding_window": 4}),
        (QWEN2, {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        (LLAMA, {"max_position_embeddings": 21, "rope_parameters": DYNAMIC_ROPE}),
        (QWEN3_MOE, {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
        (DEEPSEEK_V4, {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
    ],
    ids=["window", "window in one layer", "dynamic RoPE", "router loss", "router loss with mHC"],
)  # fmt: skip
def test_settings_that_depend_on_the_layout(row, changes):
    model = patched(row, **changes)
    assert_same_step(model, right_padded(), autocast=None if row is DEEPSEEK_V4 else AUTOCAST)
    assert dropped(model)


@pytest.mark.parametrize("row", [LLAMA, NEMOTRON, MISTRAL], ids=repr)
@pytest.mark.parametrize("rows", [1, 2])
def test_a_packed_batch_gets_no_dense_mask(row, rows, monkeypatch):
    model, made = patched(row), []
    positions = torch.tensor([[*range(12), *range(5), 9], [*range(2, 20)]], device=DEVICE)[:rows]
    tokens = torch.randint(3, 100, positions.shape).to(DEVICE)
    batch = {"input_ids": tokens, "labels": tokens, "position_ids": positions, "use_cache": False}
    packed = intervals.packed
    monkeypatch.setattr(intervals, "packed", lambda *given: made.append(packed(*given)) or made[-1])
    monkeypatch.delattr(intervals, "of_dense")
    assert_same_step(model, batch, autocast=AUTOCAST)
    assert intervals.documents_in(made[-1])[0][: 2 + rows] == (12, 5, 1, 18)[: 2 + rows]


def test_documents_inside_padded_rows_stay_apart_in_linear_attention():
    model, batch = patched(QWEN3_NEXT), batch_of("1111111111", "1111110000")
    batch["seq_idx"] = torch.tensor([[0] * 4 + [1] * 6, [0] * 3 + [1] * 7], device=DEVICE)
    assert kernelgraft.verify(model, batch)
    model(**batch)
    assert dropped(model)


@pytest.mark.parametrize("fused_loss", [True, False])
@pytest.mark.filterwarnings("ignore:kernelgraft. token_logprobs holds")
def test_token_logprobs_drops_the_padding(fused_loss):
    model, batch = LLAMA.build(), batch_of("0000011111", "1111111000")
    del batch["labels"]
    expected = kernelgraft.token_logprobs(model, batch)
    kernelgraft.apply_kernels(model, fused_loss=fused_loss)
    torch.testing.assert_close(kernelgraft.token_logprobs(model, batch), expected)
    assert dropped(model) == 7


class _AcrossTokens(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.cumsum(1) / 10)


def hook_on(name):
    return lambda model, _: model.model.get_submodule(name).register_forward_hook(
        lambda m, a, y: y + y[:, :1]
    )


def wrap_the_mlp(model, _):
    model.model.layers[0].mlp = _AcrossTokens(model.model.layers[0].mlp)


def add_a_softmax_over_tokens(model, _):
    model.model.layers[0].mlp = torch.nn.Sequential(model.model.layers[0].mlp, torch.nn.Softmax(1))


def register_attention(model, monkeypatch):
    def halved(*args, **kwargs):
        return sdpa_attention_forward(*args, **kwargs)[0] / 2, None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "halved", halved)
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "halved", sdpa_mask)
    model.set_attn_implementation("halved")


def replace_sdpa(_, monkeypatch):
    stock = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: stock(*a, **k) / 2
    )


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (hook_on("layers.1"), "hook"),
        (hook_on("norm"), "hook"),
        (wrap_the_mlp, "module"),
        (add_a_softmax_over_tokens, "module"),
        (register_attention, "implementation"),
        (replace_sdpa, "replaced"),
    ],
    ids=[
        "hook",
        "hook after the layers",
        "foreign module",
        "token mixer",
        "chosen attention",
        "replaced attention",
    ],
)
def test_whoever_comes_later_gets_the_padded_batch(change, code, monkeypatch):
    model = patched()
    step(model, right_padded())
    change(model, monkeypatch)
    assert codes_of(model, "unpad") == {code}
    assert_same_step(model, right_padded())
    assert dropped(model) == 30


def test_upstreams_linear_attention_gets_the_padded_batch():
    model = QWEN3_NEXT.build()
    kernelgraft.apply_kernels(model, linear_attention=False)
    assert_same_step(model, right_padded())
    assert "GatedDeltaNet cannot keep documents apart" in said(model)


@pytest.mark.gpu
def test_float32_layers_after_a_bfloat16_embedding():
    model = patched()
    model.model.embed_tokens.bfloat16()
    torch.testing.assert_close(
        model(**right_padded()).loss, unpatched_copy(model)(**right_padded()).loss, rtol=2**-8, atol=0
    )
    assert dropped(model)


def test_a_nan_stays_in_its_row_beside_a_recurrence():
    model, batch = patched(QWEN3_NEXT), right_padded()
    embeddings = model.get_input_embeddings()(batch.pop("input_ids")).detach()
    embeddings[0, 0], batch["labels"][0] = torch.nan, -100
    with torch.no_grad():
        losses = [each(inputs_embeds=embeddings, **batch).loss for each in (model, unpatched_copy(model))]
    torch.testing.assert_close(*losses)


def test_the_switch():
    model = LLAMA.build()
    kernelgraft.apply_kernels(model, unpad=False)
    assert_same_step(model, right_padded())
    assert not dropped(model)
    assert "switched off" in said(model)


@pytest.mark.skipif(ON_GPU, reason="a GPU draws the noise of a tensor by its launch")
def test_neftune_adds_its_noise_to_the_padded_batch(tmp_path):
    models = LLAMA.build(), LLAMA.build()
    losses = []
    for flag, model in enumerate(models):
        trainer = make_trainer(
            model, arguments(tmp_path, use_kernelgraft=bool(flag), neftune_noise_alpha=20, max_steps=3)
        )
        trainer.train()
        losses.append(logged_losses(trainer))
    assert dropped(models[1])
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)


def test_prompt_tuning():
    model = peft.get_peft_model(
        LLAMA.build(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    kernelgraft.apply_kernels(model.to(DEVICE))
    assert_same_step(model, right_padded())
    assert dropped(model) == 30


def test_adapters_by_row_keep_their_rows():
    model = patched(lora=True).eval()
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    batch = right_padded() | {"adapter_names": ["default", "other", "__base__"], "use_cache": False}
    torch.testing.assert_close(model.eval()(**batch).loss, unpatched_copy(model)(**batch).loss)
    assert not dropped(model)


def test_an_image_among_the_tokens():
    skip_if_it_keeps_its_padding(QWEN3_5)
    model = QWEN3_5.build()
    config, batch = model.config, right_padded()
    config.image_token_id, vision = 101, model.config.vision_config
    batch["input_ids"][0, 3:7] = config.image_token_id
    pixels = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    batch |= {
        "pixel_values": torch.randn(16, pixels, device=DEVICE),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=DEVICE),
        "mm_token_type_ids": (batch["input_ids"] == config.image_token_id).int(),
    }
    kernelgraft.apply_kernels(model)
    assert_same_step(model, batch)
    assert dropped(model) == 30


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("row", [NEMOTRON, QWEN3_NEXT, DEEPSEEK_V4], ids=repr)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointing(row, reentrant):
    model = patched(row)
    expected = Expected(model, right_padded())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected.assert_met_by(model)
    assert dropped(model)


def test_attention_dropout_acts_on_a_flattened_batch():
    model, batch = patched(attention_dropout=0.5), right_padded() | {"use_cache": False}
    with torch.autocast(DEVICE, AUTOCAST, enabled=ON_GPU):
        losses = [model.train(mode)(**batch).loss.item() for mode in (True, True, False, False)]
    assert losses[0] != losses[1] and losses[2] == losses[3] and dropped(model) == 120


def test_verify_allows_for_dropout_and_still_sees_a_wrong_layout(monkeypatch):
    model = patched(lora=True, attention_dropout=0.2)
    assert kernelgraft.verify(model, right_padded())
    monkeypatch.setattr(intervals, "of_function", lambda _, tokens: intervals.common(tokens))
    verdict = kernelgraft.verify(model, right_padded())
    assert not verdict and verdict.switch == "unpad"


@pytest.mark.gpu
@pytest.mark.parametrize("row", [LLAMA, QWEN3_NEXT], ids=repr)
def test_a_step_waits_for_the_gpu_only_before_its_layers(row):
    model, batch = patched(row, dtype=torch.bfloat16), right_padded()
    kernelgraft.apply_kernels(model, cuda_graphs=False)
    model(**batch).loss.backward()
    with pytest.warns(UserWarning) as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model(**batch).loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [warning.filename for warning in caught if "called a synchronizing" in str(warning.message)]
    # For a recurrence, Transformers looks at the mask too, just after our wait and before any layer.
    assert [name.rpartition("/")[2] for name in waits] in (["tokens.py"], ["tokens.py", "masking_utils.py"])
