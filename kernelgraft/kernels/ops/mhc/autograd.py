"""The two halves of a site, before and after its sub-layer.

The streams get a gradient by three ways: the projection, the collapsed input and the residual mix. To write
it once, the first half hands out a link, a placeholder of the streams' shape. The second half returns its own
incoming gradient, unmixed, as the link's, and the first half applies res to it while it adds the other two.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.launch import refuse_double_backward
from ...runtime.rows import empty_rows
from .coefficients import mhc_coefficients_backward, mhc_coefficients_forward
from .mixing import mhc_mix_backward, mhc_mix_forward
from .projection import padded_outputs
from .reference import Settings


class Form(NamedTuple):
    """`collapses` returns the collapsed streams in place of pre, and `links` adds the link at the end."""

    collapses: bool
    links: bool
    transposed: bool
    exact: bool


class EntryFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, settings: Settings, form: Form
    ) -> tuple[Tensor, ...]:
        parts, (*tokens, n, width) = scale.shape[0], x.shape
        pre = x.new_empty((*tokens, n), dtype=torch.float32)
        post = torch.empty_like(pre) if parts > 1 else None
        res = pre.new_empty((*tokens, n, n)) if parts > 2 else None
        z = pre.new_empty((pre.numel() // n, padded_outputs(weight)))
        mhc_coefficients_forward(x, weight, bias, scale, z, pre, post, res, form.exact, *settings)
        first = pre
        if form.collapses:
            first = x.new_empty((*tokens, width))
            mhc_mix_forward(x, None, pre, None, first, False)
        link = x.new_empty(()).expand(x.shape) if form.links else None
        ctx.save_for_backward(x, weight, bias, scale, z, pre, res)
        ctx.settings, ctx.form = settings, form
        return tuple(output for output in (first, post, res, link) if output is not None)

    @staticmethod
    def backward(ctx: Any, dfirst: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("mhc")
        x, weight, bias, scale, z, pre, res = ctx.saved_tensors
        settings, form, needed, parts = ctx.settings, ctx.form, ctx.needs_input_grad, scale.shape[0]
        dpre, dh = dfirst, None
        if form.collapses:
            dpre, dh = torch.empty_like(pre), dfirst
            mhc_mix_backward(x, None, pre, None, dh, None, None, dpre, None, False)
        dx = empty_rows(x) if needed[0] else None
        dweight = empty_rows(weight, torch.float32) if needed[1] else None
        small = z.new_empty(bias.shape[0] + parts) if needed[2] or needed[3] else None
        mhc_coefficients_backward(
            x, weight, bias, scale, z, pre, res,
            dpre, others[0] if parts > 1 else None, others[1] if parts > 2 else None,
            dh, others[-1] if form.links else None, dx, dweight, small,
            form.transposed, form.exact, settings.post_mult, settings.sinkhorn_eps, settings.iterations,
        )  # fmt: skip
        if small is None:
            return dx, dweight, None, None, None, None
        return dx, dweight, small[:-parts], small[-parts:].clone(), None, None


class MixFunction(torch.autograd.Function):
    """Pre-aggregation without `f`, and otherwise post + residual. Given a `link`, `x` must be detached."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, f: Tensor | None, mix: Tensor | None, post: Tensor | None, link: Tensor | None,
        transposed: bool, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        y = x.new_empty((*x.shape[:-2], x.shape[-1]) if f is None else x.shape, dtype=dtype)
        mhc_mix_forward(x, f, mix, post, y, transposed)
        # f is as large as a stream, and only the gradient of post needs its values.
        ctx.save_for_backward(x, f if post is not None and post.requires_grad else None, mix, post)
        ctx.transposed, ctx.f_dtype = transposed, None if f is None else f.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("mhc")
        x, f, mix, post = ctx.saved_tensors
        needs_dx, needs_df, needs_dmix, needs_dpost, is_linked = ctx.needs_input_grad[:5]
        dx = empty_rows(x) if needs_dx and mix is not None else None
        df = x.new_empty((*x.shape[:-2], x.shape[-1]), dtype=ctx.f_dtype) if needs_df else None
        dmix = empty_rows(mix) if needs_dmix else None
        dpost = empty_rows(post) if needs_dpost else None
        mhc_mix_backward(x, f, mix, post, dy, dx, df, dmix, dpost, ctx.transposed)
        return dy if needs_dx and mix is None else dx, df, dmix, dpost, dy if is_linked else None, None, None
