"""Times Trainer in a process of its own, for `kernelgraft bench` and for the repository's benchmark.

The benchmark loads this folder beside other versions of kernelgraft and of Transformers. So nothing here
imports from the rest of the package, and only `passes.py` imports Transformers at the top.
"""
