"""LoRA on experts, through PEFT's `target_parameters`."""

import peft
import pytest
import torch
from peft.tuners.lora.layer import ParamWrapper
from support import DEVICE, launches
from support.guards import assert_alike, warns_of_a_fallback
from support.models import (
    DEEPSEEK_V4,
    GPT_OSS,
    NEMOTRON_H,
    QWEN3_MOE,
    QWEN3_NEXT,
    slow_unless,
    with_lora,
)
from support.steps import a_batch, assert_same_step, step, unpatched_copy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelgraft import apply_kernels, report

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
KERNEL = "grouped LoRA"


def adapted(row=QWEN3_MOE, targets=BOTH, patched_first=False, switches=None, dtype=torch.float32, **options):
    model = row.build(**row.shallow, use_cache=False, dtype=dtype)
    if patched_first:
        apply_kernels(model, strict=True)
    model = with_lora(model, **{"target_modules": [], "target_parameters": targets} | options)
    if not patched_first:
        apply_kernels(model, strict=True, **switches or {})
    return model


def entry_of(model):
    found = report(model)
    (entry,) = [entry for entry in (*found.swapped, *found.left) if entry.kernel == KERNEL]
    return entry


def wrapper_of(model):
    return next(module for module in model.modules() if isinstance(module, ParamWrapper))


@pytest.mark.parametrize(
    ("row", "targets"),
    [
        (QWEN3_MOE, BOTH),
        (QWEN3_MOE, BOTH[1:]),
        slow_unless(False, QWEN3_MOE, BOTH[:1]),
        (GPT_OSS, BOTH),
        (NEMOTRON_H, ["experts.up_proj", "experts.down_proj"]),
        slow_unless(False, QWEN3_NEXT, BOTH),
        slow_unless(False, DEEPSEEK_V4, BOTH),
    ],
    ids=str,
)
def test_a_step_is_pefts(row, targets):
    model = adapted(row, targets, patched_first=row is GPT_OSS, rank_pattern={targets[-1]: 3})
    with launches() as launched:
        assert_same_step(model)
    entry = entry_of(model)
    assert entry.reason is None and not entry.fallbacks
    assert not {"experts", "lora"} & {left.switch for left in report(model).left}
    # Those of A and B. PEFT's way would launch one for each weight.
    assert launched["experts_gradient"] == 2 * len(targets) * len(entry.modules)


@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [
        (torch.bfloat16, torch.bfloat16),
        slow_unless(False, torch.bfloat16, None),
        slow_unless(False, torch.float32, torch.float16),
    ],
    ids=str,
)
def test_float32_adapters_in_a_16_bit_step(dtype, autocast):
    model = adapted(dtype=dtype, target_modules=["q_proj"])
    with launches() as launched:
        assert_same_step(model, autocast=autocast)
    assert launched["experts_gradient"] == 4


@pytest.mark.parametrize("reentrant", [False, slow_unless(False, True)])
def test_checkpointing_and_trained_weights(reentrant):
    model = adapted().requires_grad_()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with launches() as launched:
        assert_same_step(model)
    assert launched["experts_gradient"] == 6
    # The backward pass needs nothing that the last layer makes, so a recomputation can stop before it.
    assert launched["experts_collect"] == 2 + reentrant


class NewTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        made = [x for x in tree_leaves(result) if torch.is_tensor(x)]
        # The interpreter makes a tensor of each argument's storage, by `set_`.
        if func is not torch.ops.aten.set_.source_Storage_storage_offset:
            self.shapes |= {x.shape for x in made if x.untyped_storage().data_ptr() not in given}
        return result


@pytest.mark.parametrize("fused", [True, False])
def test_nothing_of_a_weights_size_is_made(fused):
    model = adapted(switches={"lora": fused})
    block = model.get_decoder().layers[0].mlp
    sizes = {parameter.numel() for parameter in block.parameters() if parameter.ndim == 3}
    x = torch.randn(1, 7, model.config.hidden_size, device=DEVICE, requires_grad=True)
    with NewTensors() as made:
        block(x).sum().backward()
    assert all(parameter.grad.any() for parameter in block.parameters() if parameter.requires_grad)
    largest = max(shape.numel() for shape in made.shapes)
    assert largest < min(sizes) if fused else largest >= max(sizes)


def several_adapters(model):
    torch.manual_seed(3)
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=BOTH, init_lora_weights=False)
    try:
        model.add_adapter("other", config)
    except ValueError as error:
        if "only one LoRA adapter per model with `target_parameters`" not in str(error):
            raise
        pytest.skip(f"PEFT {peft.__version__} allows one such adapter")
    model.base_model.set_adapter(["default", "other"])


def doubling_hook(module):
    module.register_forward_hook(lambda module, args, output: 2 * output)


def foreign_wrapper(model):
    class Doubling(ParamWrapper):
        def forward(self, *args):
            return 2 * super().forward(*args)

    wrapper_of(model).__class__ = Doubling


def replaced_forward(model):
    wrapper = wrapper_of(model)
    forward = wrapper.forward
    wrapper.forward = lambda *args: 2 * forward(*args)


CHANGES = {
    "merged": (lambda model: model.merge_adapter(), "adapter"),
    "disabled": (lambda model: model.base_model.disable_adapter_layers(), "adapter"),
    "several": (several_adapters, "adapter"),
    "foreign": (foreign_wrapper, "adapter"),
    "hook on the wrapper": (lambda model: doubling_hook(wrapper_of(model)), "hook"),
    "hook on the inner wrapper": (lambda model: doubling_hook(wrapper_of(model).base_layer), "hook"),
    "hook on the experts": (lambda model: doubling_hook(wrapper_of(model).get_base_layer()), "hook"),
    "replaced forward": (replaced_forward, "hook"),
}


def outputs_of_the_block(model):
    block = model.get_decoder().layers[0].mlp
    torch.manual_seed(4)
    x = torch.randn(1, 5, model.config.hidden_size, device=DEVICE, requires_grad=True)
    y = block(x)
    leaves = {"x": x} | {name: p for name, p in block.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(y.square().sum(), list(leaves.values()), materialize_grads=True)
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_left_to_peft(model, plain, code):
    assert_alike(outputs_of_the_block(model), outputs_of_the_block(plain))
    entry = entry_of(model)
    assert entry.code == code and entry.fallback_codes == {code: 1}


def warmed():
    model = adapted()
    with torch.no_grad():
        model.get_decoder().layers[0].mlp(torch.ones(1, 1, model.config.hidden_size, device=DEVICE))
    assert entry_of(model).reason is None
    return model, unpatched_copy(model)


@pytest.mark.parametrize("name", CHANGES)
def test_after_a_change_peft_runs_and_the_report_says_why(name):
    (change, code), (model, plain) = CHANGES[name], warmed()
    change(model)
    change(plain)
    with launches() as launched:
        assert_left_to_peft(model, plain, code)
    assert launched["experts_collect"] == 2


def test_a_changed_formula_of_pefts_runs(monkeypatch):
    model, plain = warmed()
    name = "get_delta_factors" if hasattr(ParamWrapper, "get_delta_factors") else "get_delta_weight"
    stock = getattr(ParamWrapper, name)

    def doubled(*args):
        result = stock(*args)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    monkeypatch.setattr(ParamWrapper, name, doubled)
    assert_left_to_peft(model, plain, "formula")


def test_a_new_scale_is_followed():
    model, plain = warmed()
    for each in (model, plain):
        wrapper_of(each).scale_layer(3.0)
    assert_alike(outputs_of_the_block(model), outputs_of_the_block(plain))
    assert entry_of(model).reason is None


def test_experts_that_are_left_alone_keep_their_adapters():
    model = adapted(switches={"experts": False})
    assert_left_to_peft(model, unpatched_copy(model), "module")

    model, plain = warmed()
    apply_kernels(model, strict=False)
    for each in (model, plain):
        each.set_experts_implementation("eager")
    with pytest.warns(UserWarning, match="experts_implementation='eager'"):
        assert_left_to_peft(model, plain, "module")
    assert "experts_implementation='eager'" in entry_of(model).reason


def test_a_call_that_the_kernels_refuse_keeps_its_adapters(monkeypatch):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    model, plain = warmed()
    chosen = model.config._experts_implementation
    stock = ALL_EXPERTS_FUNCTIONS[chosen]
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, chosen, lambda *args: 2 * stock(*args))
    with warns_of_a_fallback():
        assert_alike(outputs_of_the_block(model), outputs_of_the_block(plain))
    assert entry_of(model).fallback_codes == {"replaced": 1}


def test_an_adapter_on_a_bias_is_left_to_peft():
    model = adapted(GPT_OSS, [*BOTH, "experts.down_proj_bias"])
    assert_alike(step(model), step(unpatched_copy(model)))
    assert entry_of(model).code == "adapter" and "down_proj_bias" in entry_of(model).reason


@pytest.mark.slow
def test_generation():
    model = adapted().eval()
    tokens = [
        each.generate(input_ids=a_batch(1)["input_ids"], max_new_tokens=4, do_sample=False, use_cache=True)
        for each in (model, unpatched_copy(model))
    ]
    assert torch.equal(*tokens)
