"""The gated delta rule (arXiv 2412.06464). Each head carries a state S, of shape [key size, value size]:

S  ← exp(gₜ) · S
S  ← S + kₜ ⊗ βₜ · (vₜ − Sᵀ kₜ)
oₜ = Sᵀ qₜ

Here q and k are L2-normalised and q is scaled. In KDA (arXiv 2510.26692), each row of S has its own g.
The kernels and the reference are those of `recurrence`.
"""
