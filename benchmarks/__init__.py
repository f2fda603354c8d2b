"""Times ops and fine-tuning jobs beside their peers. docs/performance.md has the method."""

import os

# Without this, Liger's first step on a model with experts tunes for minutes.
os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")
