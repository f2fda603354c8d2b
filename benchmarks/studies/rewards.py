"""GRPO's reward curves, patched and unpatched. The task is to repeat a prompt's first token.

That is one of four, so a policy that ignores the prompt gets at most a quarter of the reward.
"""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import torch

import kernelgraft
from kernelgraft.commands.bench.timing.training import arguments_of, settings_for

from ..case import OURS
from ..jobs.contenders import Contender
from ..jobs.tasks import Tell
from ..jobs.trl_trainers import as_text, number_tokenizer
from ..jobs.worker import workers
from ..timing import counted_replays

SEEDS, STEPS, RATE = range(3), 60, 1e-3
SIDES = {OURS: Contender(OURS, OURS), "unpatched": Contender("eager", "eager")}
# The steps whose mean is one cell of the table.
WINDOW = 10
PROMPTS, GROUP, REPLY = 8, 8, 32
# The ids below these are the special tokens, so a reply can end early.
ANSWERS, FILLERS = range(3, 7), range(7, 12)
CONFIG = {"vocab_size": 16, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "pad_token_id": 0}
TIMEOUT = 150


def questions(count: int, seed: int) -> list[dict[str, Any]]:
    draws = random.Random(seed)
    return [
        {"prompt": as_text([answer, *draws.choices(FILLERS, k=draws.randint(1, 6))]), "answer": answer}
        for answer in draws.choices(ANSWERS, k=count)
    ]


def share_right(reply: list[int], answer: int) -> float:
    """The share of a full-length reply that is the answer."""
    return reply.count(answer) / REPLY


def train(tell: Tell, contender: Contender, seed: int, steps: int) -> None:
    """Tells each step's mean reward, and how many graphs were replayed while it generated."""
    import trl
    from datasets import Dataset
    from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback

    found: dict[str, Any] = {"rewards": [], "replays": []}

    # No pass but `generate` runs between a step's beginning and its rewards.
    class Beginning(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.replays = replays()

    def reward(completion_ids: list[list[int]], answer: list[int], **_: Any) -> list[float]:
        shares = list(map(share_right, completion_ids, answer))
        found["rewards"].append(sum(shares) / len(shares))
        found["replays"].append(replays() - beginning.replays)
        return shares

    settings = settings_for(PROMPTS * GROUP, lora=False, checkpointing=False)
    settings |= {
        "learning_rate": RATE,
        "seed": seed,
        "num_generations": GROUP,
        "max_completion_length": REPLY,
    }
    # TRL would pad these short rows to 128 tokens.
    settings["pad_to_multiple_of"] = None
    torch.manual_seed(seed)
    trainer = trl.GRPOTrainer(
        LlamaForCausalLM(LlamaConfig(**CONFIG)),
        reward,
        arguments_of(trl.GRPOConfig, contender.switches if contender.method == OURS else None, **settings),
        Dataset.from_list(questions(steps * PROMPTS, seed)),
        processing_class=number_tokenizer(CONFIG["vocab_size"]),
        callbacks=[beginning := Beginning()],
    )
    with counted_replays() as replays:
        trainer.train()
    tell(found)
    if contender.method == OURS:
        tell({"report": str(kernelgraft.report(trainer.model))})


def reward_curves() -> list[dict[str, dict[str, Any]]]:
    """For each seed and side. Nothing here is timed, so the runs share the GPU."""
    runs = list(product(SEEDS, SIDES))
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        workers(Path(folder), TIMEOUT) as start,
        ThreadPoolExecutor(len(runs)) as pool,
    ):
        found = {
            (seed, side): pool.submit(start(SIDES[side]).run, train, SIDES[side], seed, STEPS)
            for seed, side in runs
        }
    return [{side: found[seed, side].result() for side in SIDES} for seed in SEEDS]
