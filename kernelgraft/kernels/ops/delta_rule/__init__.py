"""The gated delta rule (arXiv 2412.06464). Each head carries a state S, of shape [key size, value size]:

S  ← exp(gₜ) · S
S  ← S + kₜ ⊗ βₜ · (vₜ − Sᵀ kₜ)
oₜ = Sᵀ qₜ

Here q and k are L2-normalised and q is scaled. The kernels take a chunk of tokens at a time. With γ the
running sum of g in the chunk:

Dᵢⱼ = exp(γᵢ − γⱼ) for j ≤ i      eᵢ = exp(γᵢ)      fⱼ = exp(γ_last − γⱼ)
T   = (I + β · (K Kᵀ ⊙ D) below the diagonal)⁻¹      P = Q Kᵀ ⊙ D
R   = β · (V − e · K S)      U = T R      O = e · Q S + P U      S ← e_last · S + Kᵀ (f · U)

No exponent is positive, so no decay can overflow. A document's start sets D, e and f to zero across it.

`prepare` makes T, P and the tokens' factors for all chunks at once. `scan` carries S, or its gradient, from
chunk to chunk. `gradients` finishes the backward pass for all chunks at once.
"""
