"""Whatever a program reads from a call is the unpatched model's value, at padded positions too."""

import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
import triton
import triton.language as tl
from support import DEVICE, ON_GPU
from support.graphs import codes_of, decoder_of, dropped, replayed
from support.models import DEEPSEEK_V4, LLAMA, NEMOTRON, QWEN3_MOE, QWEN3_NEXT
from support.older import skip_if_it_keeps_its_padding
from support.steps import assert_same_step, batch_of, right_padded, step, unpatched_copy
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import kernelgraft
from kernelgraft.graft.libraries.transformers import cache_in
from kernelgraft.kernels.runtime.device import reference_only
from kernelgraft.step.packing import outputs
from kernelgraft.step.state import state_of
from kernelgraft.tracking import tensor

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(autouse=True)
def _ops_in_pytorch():
    with reference_only():
        yield


def pair(row=LLAMA, **changes):
    skip_if_it_keeps_its_padding(row)
    model = row.build(**changes)
    kernelgraft.apply_kernels(model, strict=True)
    return model, unpatched_copy(model)


def assert_same(run, row=LLAMA, **changes):
    model, plain = pair(row, **changes)
    torch.testing.assert_close(run(model), run(plain), rtol=1e-3, atol=1e-4)
    assert dropped(model)
    return model


def without_labels():
    return right_padded() | {"labels": None}


def reads(model):
    return state_of(decoder_of(model)).total("reads")


def z_loss(output):
    return output.loss + 0.1 * output.logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("row", [QWEN3_MOE, DEEPSEEK_V4], ids=repr)
def test_every_output_in_every_mode(row, training, mode):
    def run(model):
        with mode():
            output = model.train(training)(
                **right_padded(), output_hidden_states=True, output_router_logits=True
            )
        assert output.hidden_states[-1].shape[:2] == (3, 22)
        return list(output), [output.loss, output.logits, output.hidden_states, output.router_logits]

    model, plain = pair(row)
    (names, values), (expected_names, expected) = run(model), run(plain)
    assert names == expected_names and dropped(model)
    torch.testing.assert_close(values, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["cross_entropy", "log_softmax"])
def test_a_wrapper_around_one_of_pytorchs_functions_acts_once(name, monkeypatch):
    stock = getattr(F, name)

    def run(model):
        batch = right_padded()
        labels = batch.pop("labels").flatten()
        logits = model(**batch).logits.flatten(0, 1)
        with monkeypatch.context() as changes:
            changes.setattr(F, name, lambda *args, **kwargs: 2 * stock(*args, **kwargs))
            return getattr(F, name)(logits, labels if name == "cross_entropy" else -1)

    assert dropped(assert_same(run))


@pytest.mark.skipif("weight" not in inspect.signature(F.l1_loss).parameters, reason="it takes no weight")
def test_an_l1_loss_keeps_its_weight():
    def run(model):
        batch = right_padded()
        hidden = model(**batch, output_hidden_states=True).hidden_states[-1]
        weight = batch["attention_mask"][..., None].expand(hidden.shape).float()
        return F.l1_loss(hidden, torch.zeros_like(weight), reduction="sum", weight=weight)

    assert dropped(assert_same(run))


def test_a_tuple_for_an_output():
    assert_same(lambda model: model(**right_padded(), return_dict=False)[:2])


@pytest.mark.parametrize("checkpointing", [None, False, True])
@pytest.mark.parametrize("row", [LLAMA, NEMOTRON, QWEN3_NEXT], ids=repr)
def test_a_loss_that_reads_the_padding_is_right_at_once_and_then_keeps_it(row, checkpointing):
    model, _ = pair(row, lora=row is NEMOTRON)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    for _ in range(2):
        assert_same_step(model, right_padded(), z_loss)
        assert dropped(model) == 30
    assert codes_of(model, "unpad") == {"padding_read"}


def test_such_a_gradient_reaches_the_inputs_and_autograd_grad_without_touching_any_grad():
    def run(model):
        batch = right_padded()
        embeddings = model.get_input_embeddings()(batch.pop("input_ids")).detach().requires_grad_()
        calls, weight = [], decoder_of(model).layers[0].mlp.up_proj.weight
        weight.register_hook(calls.append)
        gradients = torch.autograd.grad(
            z_loss(model(inputs_embeds=embeddings, **batch)), [embeddings, weight]
        )
        assert len(calls) == 1 and all(parameter.grad is None for parameter in model.parameters())
        return gradients

    assert_same(run)


def test_a_teacher():
    def run(teacher):
        with torch.no_grad():
            return [teacher.eval()(**right_padded()).logits.softmax(-1).tolist() for _ in range(4)]

    # After two reads in a row, it keeps its padding in this mode alone.
    model = assert_same(run)
    assert dropped(model) == 60
    step(model.train(), right_padded())
    assert dropped(model) == 90


@pytest.mark.parametrize("read", ["padding", "cache"])
def test_a_layer_that_was_frozen_during_the_call_gets_no_gradient(read):
    def run(model):
        def objective(output):
            model.requires_grad_()
            return z_loss(output) if read == "padding" else cache_in(output).layers[-1].keys.square().mean()

        model.model.layers[0].requires_grad_(False)
        return step(model, right_padded(), objective)

    assert_same(run)


def test_a_frozen_body():
    def run(model):
        model.model.requires_grad_(False)
        return step(model, right_padded(), z_loss)

    assert_same(run)


@pytest.mark.parametrize(
    ("rows", "drops"), [(("1" * 20, "11" + "0" * 18, "1" + "0" * 19), 4), (("1" * 20, "1" * 12 + "0" * 8), 2)]
)
def test_a_logged_mean_keeps_the_padding_only_where_a_further_forward_pass_costs_more(rows, drops):
    batch = batch_of(*rows)

    def run(model):
        means = []
        for _ in range(4):
            output = model(**batch)
            means.append(output.logits.detach().mean().item())
            output.loss.backward()
        return means, [parameter.grad for parameter in model.parameters()]

    assert dropped(assert_same(run)) == drops * (batch["attention_mask"] == 0).sum()


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file)


@triton.jit
def _copy_kernel(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, tl.load(source + places, places < count), places < count)


def through_a_triton_kernel(x):
    copied = torch.empty(x.shape, device=x.device)
    _copy_kernel[triton.cdiv(x.numel(), 4096),](x.contiguous(), copied, x.numel(), 4096)
    return copied


READERS = {
    "numpy": lambda x: x.detach().cpu().numpy(),
    "tolist": lambda x: x.tolist(),
    "item": lambda x: x[1, -1, 0].item(),
    "print": lambda x: float(str(x[1, -1, :1]).partition("[")[2].partition("]")[0]),
    "format": lambda x: float(f"{x[1, -1, 0]:.5f}"),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "save": saved_and_loaded,
    "deepcopy": lambda x: copy.deepcopy(x.detach()),
    "dlpack": lambda x: torch.from_dlpack(x.detach()),
    "data": lambda x: x.data.sum(),
    "new data": lambda x: setattr(x, "data", x.data / 2) or x.sum(),
    "triton": through_a_triton_kernel,
    "out": lambda x: torch.add(x.detach(), 1, out=torch.empty(x.shape, device=x.device)),
    "compiled": lambda x: torch.compile(lambda y: y.sin().sum(1), backend="aot_eager")(x),
    "checkpointed": lambda x: torch.utils.checkpoint.checkpoint(torch.mean, x, use_reentrant=False),
    "dropout": lambda x: torch.native_dropout(x, 0.5, True)[0].sum(),
    "unsqueeze_": lambda x: x.clone().unsqueeze_(0).sum(2),
    "bits": lambda x: x.detach().view(torch.int32).view(torch.float32),
}


@pytest.mark.parametrize("name", ["logits", "hidden_states"])
@pytest.mark.parametrize("reader", READERS)
def test_any_way_of_reading(reader, name):
    def run(model):
        output = model(**right_padded(), output_hidden_states=True)
        torch.manual_seed(0)
        return READERS[reader](output.logits if name == "logits" else output.hidden_states[-1])

    assert reads(assert_same(run)) == 1
    torch.compiler.reset()


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("index", [0, 1, 2])
def test_hooks_on_hidden_states(index, dropout):
    """Under dropout, a packed batch has no unpatched twin, and a hook that doubles shows the same."""
    model, plain = pair(attention_dropout=dropout)

    def run(each, hook):
        torch.manual_seed(0)
        output = each(**right_padded(), output_hidden_states=True)
        if hook is not None:
            output.hidden_states[index].register_hook(hook)
            output.hidden_states[index].retain_grad()
        return torch.autograd.grad(output.loss, each.model.embed_tokens.weight)[0], output.hidden_states[
            index
        ]

    if dropout:
        expected = run(model, None)[0]
        torch.testing.assert_close(run(model, lambda gradient: 2 * gradient)[0], 2 * expected)
        assert dropped(model) == 60
    else:
        (actual, x), (expected, y) = (run(each, lambda gradient: -gradient.tanh()) for each in (model, plain))
        torch.testing.assert_close((actual, x.grad), (expected, y.grad), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("objective", [lambda output: output.loss, z_loss], ids=["masked", "z-loss"])
@pytest.mark.parametrize("name", ["logits", "hidden_states", "router_logits"])
@pytest.mark.parametrize("way", ["grad", "retain_grad"])
def test_the_gradient_of_an_output(way, name, objective):
    def run(model):
        output = model(**right_padded(), output_hidden_states=True, output_router_logits=True)
        x = output.logits if name == "logits" else output[name][0 if name == "router_logits" else 1]
        if way == "grad":
            return torch.autograd.grad(objective(output), x)
        x.retain_grad()
        objective(output).backward()
        return x.grad, [parameter.grad for parameter in model.parameters()]

    assert_same(run, QWEN3_MOE)


@pytest.mark.parametrize("row", [LLAMA, QWEN3_NEXT], ids=repr)
def test_layers_that_the_loss_does_not_use_get_no_gradient(row, with_graphs):
    """Zeros would let weight decay move them, and FSDP gather them on only some ranks."""
    skip_if_it_keeps_its_padding(row)
    model = row.build()
    kernelgraft.apply_kernels(model)
    for each in (unpatched_copy(model), model, model, model):
        each.zero_grad()
        with torch.autocast(DEVICE, with_graphs, enabled=with_graphs is not None):
            output = each(**right_padded(), output_hidden_states=True, use_cache=False)
        output.hidden_states[1][:, 0].square().mean().backward()
        first, *others = each.model.layers
        assert first.input_layernorm.weight.grad.any()
        assert all(p.grad is None for layer in others for p in layer.parameters())
    assert replayed(model)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_loss_on_a_router_alone_gives_its_experts_no_gradient(checkpointing, with_graphs):
    model, found = QWEN3_MOE.build(), []
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    kernelgraft.apply_kernels(model)
    for each in (unpatched_copy(model), model, model, model):
        each.zero_grad()
        with torch.autocast(DEVICE, with_graphs, enabled=with_graphs is not None):
            output = each.model(right_padded()["input_ids"], output_router_logits=True, use_cache=False)
        output.router_logits[0].square().mean().backward()
        found.append({name for name, p in each.named_parameters() if p.grad is not None})
    assert replayed(model) and "model.layers.0.mlp.gate.weight" in found[0]
    assert all(names == found[0] for names in found)


def test_a_gradient_that_slips_past_the_tracking_raises():
    model, _ = pair()
    hidden = model.model(**right_padded() | {"labels": None}).last_hidden_state
    with pytest.raises(RuntimeError, match="unpad=False"):
        tensor.with_placeholders(hidden).sum().backward()


def test_a_given_gradient_at_padded_positions():
    def run(model):
        batch = right_padded()
        hidden = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
        hidden.tanh().backward(torch.ones_like(hidden))
        return [parameter.grad for parameter in model.model.parameters()]

    assert_same(run)


@pytest.mark.parametrize("fused", [False, True])
def test_a_loop_that_reads_after_the_optimizers_step(fused):
    def run(model):
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.1, fused=fused), []
        for _ in range(3):
            batch = right_padded()
            logits = model(**without_labels()).logits
            F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:]).backward()
            optimizer.step()
            seen.append(logits.tolist())
        return seen

    assert_same(run)


def test_a_read_that_comes_too_late_raises_and_names_the_switch():
    model, _ = pair()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        output = model(**right_padded(), output_hidden_states=True)
        output.loss.backward()
        optimizer.step()
    real = right_padded()["attention_mask"].bool()
    assert output.hidden_states[-1][real].isfinite().all()
    with pytest.raises(RuntimeError, match=r"weights or settings have changed.*unpad=False"):
        output.hidden_states[-1].sum()
    with pytest.raises(RuntimeError, match="fused_loss=False"):
        output.logits[real].sum()


@pytest.mark.parametrize(
    "change",
    [
        lambda model, batch: model.model.layers[1].mlp.up_proj.weight.data.mul_(1.1),
        lambda model, batch: batch["attention_mask"].fill_(1),
        lambda model, batch: model.model.layers[0].register_forward_hook(lambda _, args, y: y.flip(1)),
        lambda model, batch: model.bfloat16(),
    ],
    ids=["data", "mask", "hook", "dtype"],
)
def test_any_change_before_a_read_is_found(change):
    (model, _), batch = pair(), right_padded()
    hidden = model(**batch, output_hidden_states=True).hidden_states[-1]
    change(model, batch)
    with pytest.raises(RuntimeError, match="unpad=False"):
        hidden.sum()


def test_an_operand_that_changes_before_a_read_is_found():
    model, _ = pair()
    shift = torch.zeros(3, 22, 1, device=DEVICE)
    shifted = model(**right_padded(), output_hidden_states=True).hidden_states[-1] + shift
    shift += 1
    with pytest.raises(RuntimeError, match="unpad=False"):
        shifted.sum()


def test_a_read_in_another_mode_and_with_another_adapter():
    def run(model):
        with torch.no_grad(), model.disable_adapter(), torch.autocast(DEVICE, torch.bfloat16, enabled=False):
            logits = model.eval()(**without_labels()).logits
        model.train()
        state = torch.get_rng_state()
        with torch.autocast(DEVICE, torch.bfloat16):
            values = logits.tolist()
        assert all(module.training for module in model.modules()) and torch.equal(
            state, torch.get_rng_state()
        )
        return values

    assert_same(run, lora=True, attention_dropout=0.5)


def test_a_read_after_the_patch_is_undone():
    model = LLAMA.build()
    expected = model(**right_padded()).logits
    with kernelgraft.apply_kernels(model):
        logits = model(**right_padded()).logits
        assert dropped(model)
    torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-4)


def test_outputs_that_are_collected_do_not_pile_up():
    model, _ = pair()
    with torch.no_grad():
        kept = [model(**without_labels()).logits.argmax(-1) for _ in range(2 * outputs.MOST_KEPT_CALLS)]
    assert dropped(model) == 30 * (outputs.MOST_KEPT_CALLS + 1) and torch.equal(kept[0], kept[-1])


def test_a_step_leaves_no_cycle_behind():
    model, _ = pair()
    step(model, right_padded())
    gc.collect()
    gc.disable()
    try:
        output = model(**right_padded(), output_hidden_states=True)
        loss = output.loss + output.logits.tanh()[right_padded()["attention_mask"].bool()].mean()
        loss.backward()
        (alive,) = (weakref.ref(each) for each in outputs._all_alive() if each.call.decoder is model.model)
        del output
        assert alive() is None
    finally:
        gc.enable()


def cache_of(output):
    return next(output[name] for name in ("cache", "past_key_values") if name in output)


def test_the_cache_that_a_call_makes_by_default():
    (model, plain), batch = pair(), right_padded()
    expected, lazy = cache_of(plain(**batch)), cache_of(model(**batch))
    assert "not filled" in repr(lazy)
    copied = copy.copy(lazy)
    assert type(copied) is type(expected)
    for cache in (lazy, copied, cache_of(model(**batch))):
        torch.testing.assert_close(cache.layers[1].keys, expected.layers[1].keys, rtol=1e-4, atol=1e-4)
    assert dropped(model) == 30 and codes_of(model, "unpad") == {"cache"}
    assert pickle.loads(pickle.dumps(lazy)).get_seq_length() == 22


def test_the_cache_has_the_weights_of_its_call():
    def run(model):
        output = model(**right_padded())
        output.loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return cache_of(output).layers[1].keys

    assert_same(run)


def test_the_cache_has_the_gradient_mode_of_its_call():
    def run(model):
        cache = cache_of(model(**right_padded()))
        with torch.no_grad():
            cache.get_seq_length()
        return torch.autograd.grad(cache.layers[1].values.sin().sum(), model.model.embed_tokens.weight)

    assert_same(run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_decoder(reentrant):
    model, _ = pair(use_cache=False)
    expected = step(unpatched_copy(model), right_padded())
    if reentrant:
        decoder, batch = model.model, right_padded()
        embeddings = decoder.embed_tokens(batch["input_ids"])
        hidden = torch.utils.checkpoint.checkpoint(
            lambda x: decoder(inputs_embeds=x, attention_mask=batch["attention_mask"])[0],
            embeddings,
            use_reentrant=True,
        )
        F.cross_entropy(model.lm_head(hidden)[:, :-1].mT, batch["labels"][:, 1:]).backward()
        actual = [parameter.grad for parameter in model.parameters()]
    else:
        model.model = checkpoint_wrapper(model.model)
        actual = list(step(model, right_padded()).values())[1:]
    torch.testing.assert_close(actual, list(expected.values())[1:], rtol=1e-3, atol=1e-5)


def test_another_model_inside_the_call():
    def run(model):
        inner, other = LLAMA.build(), batch_of("1" * 22, "1" * 22, "1" * 3 + "0" * 19)
        if type(model) is not transformers.LlamaForCausalLM:
            kernelgraft.apply_kernels(inner)

        def add(module, args, y):
            return y + inner.model(other["input_ids"], other["attention_mask"])[0].detach().mean(1, True)

        model.model.embed_tokens.register_forward_hook(add)
        return step(model, right_padded())

    assert_same(run)


def test_compute_metrics_gets_the_unpatched_predictions(tmp_path):
    def run(model):
        found = []
        arguments = transformers.TrainingArguments(
            tmp_path, use_cpu=not ON_GPU, report_to=[], disable_tqdm=True
        )
        rows = [{name: x[row].cpu() for name, x in right_padded().items()} for row in range(3)]
        transformers.Trainer(
            model,
            arguments,
            eval_dataset=rows * 12,
            preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
            compute_metrics=lambda results: found.append(results.predictions) or {},
        ).evaluate()
        return found

    assert_same(run)
