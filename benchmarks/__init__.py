"""Times each op and each whole model beside its peers. docs/performance.md describes the method."""

import os

# Without this, Liger's first step on a model with experts tunes for minutes.
os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")
