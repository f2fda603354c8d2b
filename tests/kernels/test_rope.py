import pytest
import torch
from support import DEVICE
from support.ops import Draw
from support.ops.layers import plain_rope, rope_inputs

from kernelgraft import kernels


def tables(positions, size):
    angles = torch.tensor(positions, device=DEVICE)[..., None] / 2.0 ** torch.arange(size // 2, device=DEVICE)
    angles = angles.repeat(1, 1, 2)
    return angles.cos(), angles.sin()


def followed_by_nan(table):
    padded = torch.full((2, *table.shape), float("nan"), device=DEVICE)
    return padded[0].copy_(table)


def test_partial_rope_passes_the_rest_through_and_stays_inside_the_table():
    q = Draw().constant(1, 2, 3, 16)
    cos, sin = map(followed_by_nan, tables([[0, 1, 2]], 8))
    rotated, _ = kernels.rope(q, None, cos, sin)
    assert torch.equal(rotated[..., 8:], q[..., 8:])
    torch.testing.assert_close(rotated, plain_rope(q, None, cos, sin)[0])


def test_each_batch_row_has_its_own_positions():
    q = Draw().constant(1, 2, 1, 16).expand(2, 2, 3, 16)
    rotated, _ = kernels.rope(q, None, *tables([[0, 1, 2], [0, 2, 5]], 16))
    # Position 2 is the first row's third token and the second row's second.
    assert torch.equal(rotated[0, :, 2], rotated[1, :, 1])
    assert not torch.allclose(rotated[0, :, 2], rotated[1, :, 2])


def test_heads_after_tokens_and_a_table_without_a_batch():
    q, k, cos, sin = rope_inputs(Draw(), table_batch=1).values()
    rotated = kernels.RoPE(heads_dim=2)(q.transpose(1, 2), k.transpose(1, 2), cos[0], sin[0])
    torch.testing.assert_close([x.transpose(1, 2) for x in rotated], plain_rope(q, k, cos, sin))


def test_outputs_and_gradients_keep_the_projections_layout():
    inputs = rope_inputs(Draw())
    rotated, _ = kernels.rope(**inputs)
    (gradient,) = torch.autograd.grad(rotated, inputs["q"], torch.ones(rotated.shape, device=DEVICE))
    assert rotated.stride() == gradient.stride() == inputs["q"].stride()


@pytest.mark.parametrize(("used", "unused"), ["qk", "kq"])
def test_an_unused_output_gives_its_input_no_gradient(used, unused):
    def only_used(rope):
        return lambda **inputs: rope(**inputs)["qk".index(used)]

    inputs, plain_inputs = rope_inputs(Draw()), rope_inputs(Draw())
    only_used(kernels.rope)(**inputs).square().sum().backward()
    only_used(plain_rope)(**plain_inputs).square().sum().backward()
    torch.testing.assert_close(inputs[used].grad, plain_inputs[used].grad)
    assert inputs[unused].grad is None


@pytest.mark.parametrize("frozen", ["q", "k"])
def test_a_frozen_input_gives_a_frozen_output(frozen):
    inputs = rope_inputs(Draw())
    inputs[frozen] = inputs[frozen].detach()
    assert [x.requires_grad for x in kernels.rope(**inputs)] == [frozen != "q", frozen != "k"]
