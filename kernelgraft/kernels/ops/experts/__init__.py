"""A mixture of experts, with no host sync and no atomics.

y[t] = Σₖ weights[t, k] · MLP of expert choices[t, k] (x[t])

Each choice of each token is a row, and the rows are sorted by expert. Token t's k-th has the row slots[t, k].

gather:  rows[slots[t, k]] = x[t]
sum:     y[t] = Σₖ weights[t, k] · rows[slots[t, k]]

Each is the other's gradient. A choice of no expert has a negative slot: its row, ~slot, comes after those of
all the experts, and is never read. Between the two, each layer of the MLP is a grouped matmul, which gathers
its rows as it loads them. An adapter is two more grouped matmuls, as narrow as its rank.
"""

# Pickles name this package.
from .api import GatherByExpert, SumFromExperts, gather_by_expert, sort_by_expert, sum_from_experts

__all__ = ["GatherByExpert", "SumFromExperts", "gather_by_expert", "sort_by_expert", "sum_from_experts"]
