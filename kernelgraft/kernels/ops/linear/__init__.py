"""Linear layers that read one input, each with an optional LoRA adapter, as one `autograd.Function`.

low = scale · dropout(x) · Aᵀ
y   = low · Bᵀ + bias + x · Wᵀ

The matmuls with W are PyTorch's, whatever its format (`weights.py`). Each adds onto its output, so no pass of
its own casts, scales or adds anything as large as `x` or `y`. The matmuls with A and B only move memory, so
a whole group's are launched together, and read each tensor once in each pass.
"""
