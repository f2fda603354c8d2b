"""Linear + cross-entropy, a chunk of tokens at a time, so that the logits are never held whole.

z    = logit_scale · (x · weightᵀ + bias),  then softcap · tanh(z / softcap) if there is a cap
loss = lse(z) − (1 − smoothing) · z[target] − smoothing · mean(z) + z_loss · lse(z)²
dz   = softmax(z) · (1 + 2 · z_loss · lse(z)) − (1 − smoothing) · onehot(target) − smoothing / vocabulary

With p = softmax(z), a token's entropy is H = −Σ p · log p, and its gradient is −p · (log p + H).
"""
