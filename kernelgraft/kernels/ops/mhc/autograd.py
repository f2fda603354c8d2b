"""The two halves of a site, before and after its sub-layer.

The streams get a gradient by three ways: the projection, the collapsed input and the residual mix. To write
it once, the first half hands out a link, a placeholder of the streams' shape. The second half returns its own
incoming gradient, unmixed, as the link's, and the first half applies res to it while it adds the other two.
"""

from typing import Any

import torch
from torch import Tensor

from ...runtime.function import Gradients, OpFunction, OpInfo, checked_backward
from ...runtime.rows import empty_rows
from .coefficients import mhc_coefficients_backward, mhc_coefficients_forward
from .mixing import MixGradients, mhc_mix_backward, mhc_mix_forward
from .projection import mhc_stream_gradient, padded_outputs
from .reference import Coefficients, EntryOptions, Inputs, Settings, entry_reference, mix_reference


class EntryFunction(OpFunction):
    """The first half of a site. It returns the fields of an `Entry`."""

    reference = staticmethod(entry_reference)
    info = OpInfo("the site", "mhc", ("pre", "collapsed streams", "post", "res", None), rounded=("weight",))

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        scale: Tensor,
        settings: Settings,
        options: EntryOptions,
    ) -> tuple[Tensor | None, ...]:
        *tokens, n, width = x.shape
        pre = x.new_empty((*tokens, n), dtype=torch.float32)
        post = torch.empty_like(pre) if len(scale) > 1 else None
        res = pre.new_empty((*tokens, n, n)) if len(scale) > 2 else None
        inputs, z = Inputs(x, weight, bias, scale), pre.new_empty((pre.numel() // n, padded_outputs(weight)))
        mhc_coefficients_forward(inputs, settings, options.exact, z, Coefficients(pre, post, res))
        collapsed = None
        if options.collapses:
            collapsed = x.new_empty((*tokens, width))
            mhc_mix_forward(x, f=None, mix=pre, post=None, y=collapsed, transposed=False)
        link = x.new_empty(()).expand(x.shape) if options.links else None
        ctx.save_for_backward(x, weight, bias, scale, z, pre, res)
        ctx.settings, ctx.options = settings, options
        ctx.materialize_grads = False
        return None if options.collapses else pre, collapsed, post, res, link

    @staticmethod
    @checked_backward("mhc")
    def backward(
        ctx: Any,
        dpre: Tensor | None,
        dcollapsed: Tensor | None,
        dpost: Tensor | None,
        dres: Tensor | None,
        dlink: Tensor | None,
    ) -> Gradients:
        x, weight, bias, scale, z, pre, res = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias, needs_dscale = ctx.needs_input_grad[:4]

        if dcollapsed is not None:
            dpre = torch.empty_like(pre)
            mhc_mix_backward(x, None, pre, None, dcollapsed, MixGradients(dmix=dpre), transposed=False)
        # The coefficients share their parameters, so an unused one adds zeros to the others' gradient.
        if dpre is None:
            dpre = torch.zeros_like(pre)
        if dpost is None and len(scale) > 1:
            dpost = torch.zeros_like(pre)
        if dres is None and res is not None:
            dres = torch.zeros_like(res)

        inputs, dz, dbias, dscale = Inputs(x, weight, bias, scale), torch.empty_like(z), None, None
        sums = z.new_empty(len(bias) + len(scale)) if needs_dbias or needs_dscale else None
        mhc_coefficients_backward(inputs, ctx.settings, z, Coefficients(dpre, dpost, dres), dz, sums)
        if sums is not None:
            # Two gradients must not share their memory.
            dbias, dscale = sums[: len(bias)], sums[len(bias) :].clone()

        dx = empty_rows(x) if needs_dx else None
        dweight = empty_rows(weight, torch.float32) if needs_dweight else None
        if needs_dx or needs_dweight:
            mhc_stream_gradient(x, weight, dz, pre, dcollapsed, res, dlink, dx, dweight, ctx.options)
        return dx, dweight, dbias, dscale


class MixFunction(OpFunction):
    """Pre-aggregation without `f`, and otherwise post + residual. Given a `link`, `x` must be detached."""

    reference = staticmethod(mix_reference)
    info = OpInfo("the mix", "mhc")

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        f: Tensor | None,
        mix: Tensor | None,
        post: Tensor | None,
        link: Tensor | None,
        transposed: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        y = x.new_empty((*x.shape[:-2], x.shape[-1]) if f is None else x.shape, dtype=dtype)
        mhc_mix_forward(x, f, mix, post, y, transposed)
        # f is as large as a stream, and only the gradient of post needs its values.
        ctx.save_for_backward(x, f if post is not None and post.requires_grad else None, mix, post)
        ctx.transposed, ctx.f_dtype = transposed, None if f is None else f.dtype
        ctx.materialize_grads = False
        return y

    @staticmethod
    @checked_backward("mhc")
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, f, mix, post = ctx.saved_tensors
        needs_dx, needs_df, needs_dmix, needs_dpost, is_linked = ctx.needs_input_grad[:5]
        dx = empty_rows(x) if needs_dx and mix is not None else None
        df = x.new_empty((*x.shape[:-2], x.shape[-1]), dtype=ctx.f_dtype) if needs_df else None
        dmix = empty_rows(mix) if needs_dmix else None
        dpost = empty_rows(post) if needs_dpost else None
        mhc_mix_backward(x, f, mix, post, dy, MixGradients(dx, df, dmix, dpost), ctx.transposed)
        return dy if needs_dx and mix is None else dx, df, dmix, dpost, dy if is_linked else None
