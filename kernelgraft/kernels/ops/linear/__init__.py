"""Linear layers that read one input, each with an optional LoRA adapter, as one step of autograd.

low = scale · x · Aᵀ
y   = low · Bᵀ + bias + x · Wᵀ

The large products are PyTorch's. Sums happen inside them, so nothing as large as `x` or `y` is cast, scaled
or added. A step with adapters waits for the host, so a group's small products are three launches in all.
"""
