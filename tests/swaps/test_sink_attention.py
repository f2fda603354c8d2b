"""Where DeepSeek-V4's attention goes back to Transformers' own."""

import pytest
import torch
from support import launches
from support.models import DEEPSEEK_V4
from support.steps import a_batch, step, unpatched_copy

from kernelgraft import apply_kernels, report


def patched(**changes):
    model = DEEPSEEK_V4.build(**DEEPSEEK_V4.shallow, **changes)
    apply_kernels(model, strict=True)
    return model


@pytest.mark.parametrize("in_config", [False, True])
def test_attention_weights_are_still_returned(in_config):
    model = patched(output_attentions=in_config).eval()
    options = {} if in_config else {"output_attentions": True}
    found, expected = (m(**a_batch(), **options).attentions for m in (model, unpatched_copy(model)))
    assert len(found) == 1
    torch.testing.assert_close(found, expected)
    (entry,) = (entry for entry in report(model).swapped if entry.kernel == "sink_attention")
    assert entry.fallback_codes == {"recorded_outputs": 1}
    with launches() as launched:
        model(**a_batch(), output_attentions=False)
    assert launched["attention_scores"] == 1


def test_a_hook_still_sees_the_weights():
    model, seen = patched(), []
    model.model.layers[0].self_attn.register_forward_hook(lambda module, args, output: seen.append(output[1]))
    model(**a_batch())
    assert seen[0].ndim == 4


def test_dropout_stays_upstreams():
    model = patched(attention_dropout=0.3)
    torch.testing.assert_close(step(model), step(unpatched_copy(model)))
    (entry,) = (entry for entry in report(model).left if entry.switch == "attention")
    assert entry.fallback_codes == {"dropout": 1} and "dropout" in entry.remedy
