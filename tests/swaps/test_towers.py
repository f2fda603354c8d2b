"""Vision towers: their norms, MLPs and RoPE, and one call of attention for images that lie end to end."""

import pytest
import torch
from support import ON_GPU, launches
from support.images import BY_ROW, GEMMA3_IMAGES, PACKING, QWEN3_VL_IMAGES, image_batch
from support.models import slow_unless, with_lora
from support.steps import assert_same_step
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kernelgraft import apply_kernels, report, verify
from kernelgraft.kernels.runtime import device as hardware
from kernelgraft.kernels.runtime.device import reference_only

ATTENTION_KERNEL = "attention_by_query"


def in_tower(entries):
    return [entry for entry in entries if any("vis" in path for path in entry.modules)]


def tower_launches(model, batch):
    images = {name: x for name, x in batch.items() if name.startswith(("pixel", "image"))}
    if model.config.model_type == "llama4":
        images["vision_feature_select_strategy"] = "default"
    with launches() as launched:
        model.get_image_features(**images)
    return launched


def attention_entry(model):
    found = report(model)
    (entry,) = (entry for entry in in_tower((*found.swapped, *found.left)) if entry.switch == "attention")
    return entry


@pytest.mark.parametrize("row", [*PACKING, *BY_ROW], ids=repr)
def test_a_tower_runs_on_the_kernels_and_matches_float64(row, with_fast_dots):
    model = row.build(**row.shallow)
    apply_kernels(model, strict=True)
    batch = image_batch(model)
    assert_same_step(model, batch)
    launched, swapped = tower_launches(model, batch), in_tower(report(model).swapped)
    assert launched["norm_forward"] >= 2 and launched["swiglu_forward"]
    assert {"norm", "activation"} <= {entry.switch for entry in swapped}
    assert not [str(entry) for entry in swapped if entry.fallbacks]
    assert bool(launched["rope"]) == (row in PACKING or row.model_type == "gemma4")
    assert launched[ATTENTION_KERNEL] == (model.config.vision_config.depth if row in PACKING else 0)


@pytest.mark.parametrize("row", [slow_unless(r is QWEN3_VL_IMAGES, r) for r in (*PACKING, *BY_ROW)], ids=repr)
def test_a_tower_with_adapters_and_checkpointing_in_bfloat16(row, with_fast_dots):
    model = row.build(dtype=torch.bfloat16, **row.shallow)
    model.gradient_checkpointing_enable()
    names = [n for n, m in model.named_modules() if type(m) is torch.nn.Linear and not n.endswith("lm_head")]
    model = with_lora(model, target_modules=names, lora_alpha=1)
    apply_kernels(model, strict=True)
    batch = image_batch(model)
    assert_same_step(model, batch, autocast=torch.bfloat16)
    # Gemma 4's adapters are inside its clamps, which must run.
    assert ("lora" in {entry.switch for entry in in_tower(report(model).swapped)}) == (
        row.model_type != "gemma4"
    )


def test_a_norms_output_can_be_viewed_where_no_kernel_runs():
    """A tower's patches come transposed, and Idefics takes a view of their last norm's output."""
    model = GEMMA3_IMAGES.build(**GEMMA3_IMAGES.shallow)
    apply_kernels(model)
    norm = next(m for m in model.model.vision_tower.modules() if isinstance(m, torch.nn.LayerNorm))
    with reference_only():
        assert norm(torch.randn(2, 16, 5, device=model.device).mT).is_contiguous()


def test_a_device_without_the_kernels_keeps_the_loop(monkeypatch):
    if ON_GPU:
        # `reference_only` leaves a GPU its kernels.
        monkeypatch.setattr(hardware, "has_slow_dots", lambda _: True)
    model = QWEN3_VL_IMAGES.build(**QWEN3_VL_IMAGES.shallow)
    apply_kernels(model, strict=True)
    with reference_only():
        assert_same_step(model, image_batch(model))
    assert list(attention_entry(model).fallback_codes) == ["hardware"]


def test_verify_passes_with_images():
    model = GEMMA3_IMAGES.build(**GEMMA3_IMAGES.shallow)
    verdict = verify(model, image_batch(model))
    assert verdict, verdict


class Boundaries(torch.Tensor):
    """Fails if the host reads it, or anything that is computed from it."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert func.__name__ not in ("tolist", "item", "__int__", "__index__", "__bool__"), "a host sync"
        result = super().__torch_function__(func, types, args, kwargs)
        return result.as_subclass(torch.Tensor) if func.__name__ == "index_select" else result


def test_attention_never_reads_the_boundaries_on_the_host(with_fast_dots):
    model = QWEN3_VL_IMAGES.build(**QWEN3_VL_IMAGES.shallow)
    attention, device = model.model.visual.blocks[0].attn, model.device
    x, tables = torch.randn(9, 16, device=device), torch.randn(2, 9, 8, device=device).unbind()
    bounds = torch.tensor([0, 2, 3, 9], dtype=torch.int32, device=device)
    expected = attention(x, bounds, position_embeddings=tables)
    with pytest.raises(AssertionError, match="a host sync"):
        attention(x, bounds.as_subclass(Boundaries), position_embeddings=tables)
    apply_kernels(model)
    found = attention(x, bounds.as_subclass(Boundaries), position_embeddings=tables)
    torch.testing.assert_close(found, expected)


def test_someones_own_attention_function_runs_for_each_image(monkeypatch, with_fast_dots):
    lengths = []

    def own(module, q, *args, **kwargs):
        lengths.append(q.shape[2])
        return sdpa_attention_forward(module, q, *args, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, "own", own)
    model = QWEN3_VL_IMAGES.build(**QWEN3_VL_IMAGES.shallow)
    apply_kernels(model, strict=True)
    model.config.vision_config._attn_implementation = "own"
    assert not tower_launches(model, image_batch(model))[ATTENTION_KERNEL]
    assert lengths == [8, 16, 24] and attention_entry(model).code == "implementation"


def test_asking_for_the_attention_weights_falls_back(with_fast_dots):
    model = QWEN3_VL_IMAGES.build(**QWEN3_VL_IMAGES.shallow)
    model.set_attn_implementation("eager")
    apply_kernels(model, strict=True)
    batch = image_batch(model)
    assert tower_launches(model, batch)[ATTENTION_KERNEL] == 1
    model.model.visual(batch["pixel_values"], batch["image_grid_thw"], output_attentions=True)
    assert list(attention_entry(model).fallback_codes) == ["recorded_outputs"]
