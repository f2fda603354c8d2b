"""Manifold-constrained hyper-connections (arXiv 2512.24880). A token has n streams x₁ … xₙ of width C.

z    = weight · flatten(x) / √(mean(x²) + norm_eps)        (n + n + n² values)
pre  = sigmoid(scale₀ · z_pre + bias_pre) + pre_eps
post = post_mult · sigmoid(scale₁ · z_post + bias_post)
res  = sinkhorn(scale₂ · z_res + bias_res)
f    = sublayer(Σᵢ preᵢ · xᵢ)
yⱼ   = postⱼ · f + Σᵢ resⱼᵢ · xᵢ                           (resᵢⱼ when transposed)

sinkhorn is a softmax along each row, plus eps, then a division by the column sums, and iterations − 1 rounds
of division by the row sums and by the column sums. Each sum has eps added.
"""
