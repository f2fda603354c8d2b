"""Times Trainer in a process of its own, for `kernelgraft bench` and for the repository's benchmark.

Only `passes.py` imports Transformers at the top, since a worker may bring another release of it.
"""
