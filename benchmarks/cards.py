"""Print the longest row that QLoRA trains, for models against cards: `python -m benchmarks.cards`.

Each cell is one search by `kernelgraft bench --longest` under a cap. Without a GPU they are its estimates.
"""

import argparse
import contextlib
import io
import json
import tempfile
from collections.abc import Sequence

from kernelgraft import cli
from kernelgraft.kernels.runtime.device import kernel_device

from .jobs import ATTENTION, LARGE, SMALL, WHOLE_GPT_OSS, WHOLE_MOE
from .jobs.job import Model
from .models import QWEN3_14B, QWEN3_32B, config_of
from .present import table

DENSE = SMALL, LARGE, Model("qwen3-14b", "qwen3", QWEN3_14B), Model("qwen3-32b", "qwen3", QWEN3_32B)
MODELS = {model.name: model for model in (*DENSE, WHOLE_GPT_OSS, WHOLE_MOE)}
# By a card's size in GB, the GiB that PyTorch may take. The rest is for CUDA's context and a display.
CAPS = {8: 7.5, 12: 11, 16: 15, 24: 22, 80: 76}
POSITIONS = {"max_position_embeddings": 131072}


def longest_row(model: Model, gib: float) -> str:
    options = ["--qlora", "--checkpointing", "--longest", f"--memory={gib}", "--json"]
    if model not in DENSE:
        options.append(f"--lora-targets={','.join(ATTENTION)}")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        config_of(model.model_type, model.config | POSITIONS).save_pretrained(folder)
        cli.main(["bench", folder, *options])
    result = json.loads(printed.getvalue())
    if "error" in result or result.get("patched", {}).get("status") == "failed":
        return "failed"
    return f"{result['longest_row']:,}" if result["longest_row"] else "none"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cards", nargs="+", type=int, choices=CAPS, default=list(CAPS), metavar="GB")
    options = parser.parse_args(arguments)
    rows = [[name, *(longest_row(MODELS[name], CAPS[gb]) for gb in options.cards)] for name in options.models]
    print("Estimated, and not measured:" if kernel_device() is None else "Measured under caps:")
    print(table(["Model", *(f"{gb} GB" for gb in options.cards)], rows))


if __name__ == "__main__":
    main()
