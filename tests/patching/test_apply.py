"""The calls, their switches and their errors, and the traps of swapping a class."""

import abc
import copy
import pickle
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.state import AcceleratorState
from support import DEVICE, ON_GPU, besides_attention, launches
from support.guards import codes_left, warns_when_patching
from support.models import LLAMA, NEMOTRON, with_lora
from support.steps import a_batch, assert_same_step, step
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, LlamaForCausalLM

from kernelgraft import apply_kernels, apply_kernels_to_llama, apply_kernels_to_nemotron, report
from kernelgraft.kernels.runtime.device import reference_only
from kernelgraft.swaps.mlp import GatedMLPSwap


def forward_launches(model):
    with launches() as launched:
        model(**a_batch())
    return besides_attention(launched)


def classes_of(model):
    return [type(module) for module in model.modules()]


@pytest.mark.parametrize(
    ("switch", "kernel"),
    [
        ("norm", "norm_forward"),
        ("activation", "swiglu_forward"),
        ("rope", "rope"),
        ("fused_loss", "cross_entropy"),
    ],
)
def test_a_switch_turns_off_its_kernel_alone(switch, kernel):
    model = LLAMA.build()
    patch = apply_kernels(model, strict=True, **{switch: False})
    assert set(LLAMA.forward) - set(forward_launches(model)) == {kernel}
    assert codes_left(model) == [(switch, "switched_off")]
    assert "left alone: switched off" in str(patch)


def test_the_report_says_what_runs_where():
    text = str(apply_kernels(NEMOTRON.build()))
    assert ("Triton kernels on cuda:0" if ON_GPU else "Triton kernels, interpreted, on cpu") in text
    assert "NemotronLayerNorm1P x5 -> layer_norm" in text


def test_on_a_cpu_the_reference_runs_and_the_report_says_so():
    model = LLAMA.build().cpu()
    batch = {name: value.cpu() for name, value in a_batch().items()}
    with reference_only(), launches() as launched:
        assert "PyTorch reference on cpu" in str(apply_kernels(model))
        assert_same_step(model, batch)
    assert not launched


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: apply_kernels(model, rms_norm=False), TypeError, "'rms_norm'.*norm, activation, rope"),
        (lambda model: apply_kernels(model, norm="no"), TypeError, "True or False"),
        (lambda model: apply_kernels(model, strict="false"), TypeError, "strict must be True or False"),
        (apply_kernels_to_nemotron, ValueError, "given a model of type 'llama'"),
        (lambda model: apply_kernels("meta-llama/Llama-3.2-1B"), TypeError, "load it first"),
        (lambda model: apply_kernels(model.lm_head), ValueError, "holds no Transformers model"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(call, error, message):
    model = LLAMA.build()
    before = classes_of(model)
    with pytest.raises(error, match=message):
        call(model)
    assert classes_of(model) == before


def test_a_family_call_refuses_a_type_without_a_table():
    model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
    with pytest.raises(ValueError, match="does not support GPT2LMHeadModel; call apply_kernels"):
        apply_kernels_to_llama(model)


@pytest.mark.parametrize("call", [apply_kernels, apply_kernels_to_llama])
def test_a_warning_names_the_users_line(call):
    model = LLAMA.build()
    model.lm_head.register_forward_hook(lambda *_: None)
    with warns_when_patching() as caught:
        call(model)
    assert [warning.filename for warning in caught] == [__file__]


def test_patching_twice_is_harmless():
    model = LLAMA.build()
    apply_kernels(model)
    classes = classes_of(model)
    patch = apply_kernels(model)
    assert classes_of(model) == classes
    patch.undo()
    assert not forward_launches(model)


def test_a_with_block_leaves_the_state_that_it_found():
    model = LLAMA.build()
    with apply_kernels(model, rope=False):
        with apply_kernels(model):
            assert "rope" in forward_launches(model)
        assert set(forward_launches(model)) == set(LLAMA.forward) - {"rope"}
    assert not forward_launches(model)


def test_a_failure_halfway_undoes_the_rest():
    model = LLAMA.build()
    before = classes_of(model)
    with (
        mock.patch.object(GatedMLPSwap, "probe", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        apply_kernels(model)
    assert classes_of(model) == before


def test_patching_leaves_the_random_state_alone():
    model = LLAMA.build()
    state = torch.get_rng_state()
    apply_kernels(model)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_on_meta_is_patched_and_runs_once_it_has_weights():
    source = LLAMA.build()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LLAMA.make_config())
        assert "weights on meta" in str(apply_kernels(model, strict=True))
    model.load_state_dict(source.state_dict(), assign=True)
    model.model.rotary_emb = source.model.rotary_emb
    assert forward_launches(model) == LLAMA.forward


def test_the_call_without_a_model_works_through_from_pretrained(tmp_path):
    LLAMA.build().save_pretrained(tmp_path)
    init = LlamaForCausalLM.__init__
    patch = apply_kernels_to_llama(strict=True)
    try:
        assert "every llama model built from now on" in str(patch)
        model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).to(DEVICE).train()
        assert not report(NEMOTRON.build()).swapped
    finally:
        patch.undo()
    assert LlamaForCausalLM.__init__ is init
    assert forward_launches(model) == LLAMA.forward


@pytest.mark.parametrize("lora", [False, True])
def test_a_deep_copy_is_whole_patched_and_independent(lora):
    model = LLAMA.build(lora=lora)
    patch = apply_kernels(model)
    twin = copy.deepcopy(model)
    assert classes_of(twin) == classes_of(model) == classes_of(copy.copy(model))
    patch.undo()
    assert forward_launches(twin) == LLAMA.forward


def test_a_pickle_holds_the_plain_model():
    model = LLAMA.build()
    apply_kernels(model)
    with pytest.warns(UserWarning, match="Patch it again after loading"):
        stored = pickle.dumps(model)
    assert b"kernelgraft" not in stored
    loaded = pickle.loads(stored)
    assert type(loaded) is LlamaForCausalLM
    torch.testing.assert_close(step(loaded), step(model))


def test_a_new_model_of_the_patched_type_is_plain():
    model = LLAMA.build()
    apply_kernels(model)
    assert type(type(model)(model.config)) is LlamaForCausalLM


def test_hooks_fire_on_swapped_modules_and_their_children():
    model, seen = LLAMA.build(), []
    mlp = model.model.layers[0].mlp
    mlp.register_forward_hook(lambda *_: seen.append("mlp"))
    apply_kernels(model, strict=True)
    mlp.down_proj.register_forward_hook(lambda *_: seen.append("down_proj"))
    assert forward_launches(model) == LLAMA.forward
    assert seen == ["down_proj", "mlp"]


def test_accelerates_device_hooks_survive_patch_and_undo():
    model, hook = LLAMA.build(), ModelHook()
    hook.pre_forward = mock.Mock(wraps=hook.pre_forward)
    add_hook_to_module(model.model.norm, hook)
    with apply_kernels(model, strict=True):
        assert forward_launches(model) == LLAMA.forward
    assert not forward_launches(model)
    assert hook.pre_forward.call_count == 2
    remove_hook_from_module(model.model.norm)
    apply_kernels(model, strict=True)
    assert forward_launches(model) == LLAMA.forward


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(mixed_precision="bf16", cpu=not ON_GPU)
    AcceleratorState._reset_state(reset_partial_state=True)


def test_undo_reaches_the_forward_that_mixed_precision_captured(accelerator):
    model = LLAMA.build()
    with apply_kernels(model):
        model = accelerator.prepare(model)
        assert forward_launches(model) == LLAMA.forward
    assert not forward_launches(model)


def test_a_forward_captured_before_patching_is_reported(accelerator):
    model = accelerator.prepare(LLAMA.build())
    with warns_when_patching():
        apply_kernels(model)
    assert codes_left(model) == [("fused_loss", "patched_late")]


def test_peft_may_wrap_after_patching():
    model = LLAMA.build()
    patch = apply_kernels(model, strict=True)
    model = with_lora(model, modules_to_save=["input_layernorm"])
    assert_same_step(model)
    assert forward_launches(model) == LLAMA.forward
    patch.undo()
    assert not forward_launches(model)


def test_swiglus_output_is_not_kept_for_backward():
    model, storages = LLAMA.build(), []
    model.model.layers[0].mlp.down_proj.register_forward_pre_hook(
        lambda _, args: storages.append(StorageWeakRef(args[0].untyped_storage()))
    )
    graphs = [model(**a_batch())]
    apply_kernels(model)
    graphs.append(model(**a_batch()))
    assert [storage.expired() for storage in storages] == [False, True]


def test_a_patched_class_stands_for_upstreams():
    """The layers' norms and the last norm get different swaps."""

    def norms_in(model):
        return [path for path, module in model.named_modules() if isinstance(module, type(model.model.norm))]

    model = LLAMA.build()
    expected = norms_in(model)
    apply_kernels(model)
    assert norms_in(model) == expected and len(expected) == 5
    assert issubclass(type(model.model.layers[0].input_layernorm), type(model.model.norm))
    assert not isinstance(model.model.norm, type(model))
    stored = pickle.dumps(type(model))
    assert b"kernelgraft" not in stored and pickle.loads(stored) is LlamaForCausalLM


def test_a_users_subclass_of_a_patched_class_is_a_class_of_its_own():
    model = LLAMA.build()
    apply_kernels(model)
    subclass = type("Subclass", (type(model.model.norm),), {})
    assert isinstance(subclass(8), subclass) and not isinstance(model.model.norm, subclass)


def test_a_model_with_a_metaclass_is_patched():
    class Abstract(LlamaForCausalLM, abc.ABC): ...

    model = LLAMA.build()
    model.__class__ = Abstract
    apply_kernels(model, strict=True)
    assert isinstance(model, Abstract) and not isinstance(model.model, Abstract)
    assert forward_launches(model) == LLAMA.forward


def test_a_part_that_no_table_names_is_proposed_and_not_required():
    model = LLAMA.build(num_hidden_layers=1)
    layer = model.model.layers[0]
    layer.input_layernorm = torch.nn.LayerNorm(48, device=DEVICE)
    layer.post_attention_layernorm = torch.nn.LayerNorm((1, 48), device=DEVICE)
    apply_kernels(model, strict=True)
    assert "layer_norm" in {entry.kernel for entry in report(model).swapped}
    assert codes_left(model) == [("norm", "size")]
