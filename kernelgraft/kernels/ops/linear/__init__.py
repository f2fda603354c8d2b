"""Linear layers that read one input, each with an optional LoRA adapter, as one step of autograd.

low = scale · x · Aᵀ                     (every adapter's A, stacked)
y   = x · Wᵀ + bias + low · Bᵀ           (for each layer, with its own columns of low)

Every product is PyTorch's. The gain is in what lies between them: sums happen inside the products, `x` is
read once for all adapters, and nothing as large as `x` or `y` is cast, scaled or added.
"""
