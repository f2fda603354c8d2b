"""Mamba-2's scan (arXiv 2405.21060). Each head carries a state S, of shape [size, state size]:

Δₜ = clamp(softplus(dtₜ + bias))
S  ← exp(Δₜ · A) · S + Δₜ · xₜ ⊗ Bₜ
yₜ = S Cₜ + D · xₜ

That is `recurrence` with C for the queries, B for the keys, Δ · A for g and Δ for β, and nothing to solve.
"""
