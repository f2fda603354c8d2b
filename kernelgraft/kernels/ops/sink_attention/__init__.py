"""Attention in which all heads share one tensor as keys and values, with a sink for each head.

s   = scale · q · kvᵀ + mask
p   = exp(s) / (exp(sink) + sum(exp(s)))
out = p · kv
ds  = p · (dp − δ),  where dp = dout · kvᵀ and δ = sum(p · dp)
dq  = scale · ds · kv,  dkv = pᵀ · dout + scale · dsᵀ · q,  dsink = −sum(the sink's share · δ)

The heads of a few tokens are the rows of a tile, so they share each load of kv. Blocks of scores that the
mask closes are never made. The open ones pass through a scratch buffer, a chunk of tiles at a time, since a
fused kernel's accumulators do not fit the registers at a head size of 512. The backward pass makes them
again, so only the inputs are saved. PyTorch's own attention has no sinks, and no fast path at that size.
"""
