"""The examples' loss curves, patched and unpatched."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = 200
SMALL = "finetune.py --compare --size small --batch-size 2 --architecture"
COMMANDS = {
    "llama": f"{SMALL} llama",
    "llama, LoRA": f"{SMALL} llama --lora",
    "nemotron": f"{SMALL} nemotron",
    "nemotron, LoRA": f"{SMALL} nemotron --lora",
    "qwen3_next": f"{SMALL} qwen3_next",
    "deepseek_v4": f"{SMALL} deepseek_v4",
    "an mHC model of one's own": "train_mhc.py --width 512 --layers 2 --sequence-length 256",
}
# The unpatched model must run Transformers' own code, and not the FLA that the benchmark installs.
WITHOUT_FLA = """
import runpy, sys
sys.modules["fla"] = None
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def _run(command: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        words = [
            sys.executable,
            "-c",
            WITHOUT_FLA,
            *command.split(),
            "--steps",
            str(STEPS),
            "--output",
            folder,
        ]
        process = subprocess.run(words, cwd=EXAMPLES, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{process.stderr[-3000:]}")
        return {"command": command, **json.loads(Path(folder, "losses.json").read_text())}


def loss_curves() -> dict[str, Any]:
    """Nothing here is timed, so the runs share the GPU."""
    with ThreadPoolExecutor(len(COMMANDS)) as pool:
        return dict(zip(COMMANDS, pool.map(_run, COMMANDS.values()), strict=True))
