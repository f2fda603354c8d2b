"""The chunked recurrence behind the delta rule and Mamba-2. A head's state S is [key size, value size].

The kernels take a chunk of tokens at a time. With γ the running sum of g in the chunk:

Dᵢⱼ = exp(γᵢ − γⱼ) for j ≤ i      eᵢ = exp(γᵢ)      fⱼ = exp(γ_last − γⱼ)      P = Q Kᵀ ⊙ D
O   = e · Q S + P U + skip · V      S ← e_last · S + Kᵀ (f · U)

Mamba-2 writes U = β · V. The delta rule *solves* for what it writes:

T = (I + β · (K Kᵀ ⊙ D) below the diagonal)⁻¹      R = β · (V − e · K S)      U = T R

No exponent is positive, so no decay can overflow. A document's start sets D, e and f to zero across it.
Those zeros are factors in matmuls, so a NaN reaches all of its chunk and the rest of its sequence.

`prepare` makes T, P and the tokens' factors for all chunks at once. `scan` carries S, or its gradient, from
chunk to chunk, and `segments` shares a long sequence among several scans. `gradients` finishes the backward
pass for all chunks at once. `channels` and `channel_gradients` have what differs when each channel of
the keys has its own g.
"""
