"""RMSNorm, LayerNorm and the L2 norm over the last dimension. They share their kernels.

s  = x + residual                    (the residual is optional)
n  = (s − mean) / √(var + eps)       (RMSNorm takes the mean to be zero)
y  = n · (weight + offset) + bias    (the offset is 0 or 1)
g  = dy · (weight + offset)
ds = (g − n · mean(g · n) − mean(g)) / √(var + eps)       (RMSNorm has no mean(g))

A gated norm multiplies y, or else s, by the SiLU or the sigmoid of its gate. With groups, each has its own
means. The L2 norm is RMSNorm with sums in place of means.
"""
