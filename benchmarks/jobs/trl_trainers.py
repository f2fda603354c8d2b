"""A job's rows, given to TRL's trainers. What the job does not set is left at TRL's defaults."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from kernelgraft.commands.bench.timing.batches import IGNORED, SPECIAL_TOKENS, Row
from kernelgraft.commands.bench.timing.training import arguments_of

from .job import Job

WORDS = list(SPECIAL_TOKENS.values())
END = WORDS.index(SPECIAL_TOKENS["eos_token"])


def as_pairs(rows: list[Row]) -> list[Row]:
    """Neighbours share the shorter of their prompts. Each keeps its length, so a step keeps its tokens."""

    def pair(first: Row, second: Row) -> Row:
        start = min(int((row["labels"] == IGNORED).sum()) for row in (first, second))
        chosen, rejected = (
            torch.cat((row["input_ids"][start:-1], torch.tensor([END]))) for row in (first, second)
        )
        return {"prompt": first["input_ids"][:start], "chosen": chosen, "rejected": rejected}

    return [pair(*neighbours) for neighbours in zip(rows[::2], rows[1::2], strict=True)]


def _word(token: int) -> str:
    return WORDS[token] if token < len(WORDS) else str(token)


def as_text(tokens: Iterable[int]) -> str:
    return "".join(f" {_word(token)}" for token in tokens)


def prompt_of(row: Row) -> str:
    return as_text(row["input_ids"][row["labels"] == IGNORED].tolist())


class Reward:
    """The share of even tokens in a reply. It keeps each step's mean length of a reply."""

    __name__ = "even"

    def __init__(self) -> None:
        self.lengths: list[float] = []

    def __call__(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.lengths.append(statistics.mean(map(len, completion_ids)))
        return [sum(token % 2 == 0 for token in reply) / len(reply) for reply in completion_ids]


def number_tokenizer(vocabulary: int) -> Any:
    """Reads each token from its number, since DPO and GRPO take their data as text."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({_word(token): token for token in range(vocabulary)}, WORDS[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL_TOKENS)


def trl_trainer(
    job: Job,
    model: Any,
    tokenizer: Any,
    rows: list[Row],
    switches: Mapping[str, Any] | None,
    **settings: Any,
) -> Any:
    import trl
    from datasets import Dataset

    records: list[dict[str, Any]]
    own: dict[str, Any] = {"max_length": None, "dataset_num_proc": 1}
    if job.trl == "GRPO":
        group = job.batch.rows // job.prompts.rows
        own = {"num_generations": group, "max_completion_length": job.batch.longest, "shuffle_dataset": False}
        # The models' own configs turn the cache off, for training.
        own["generation_kwargs"] = {"use_cache": True}
        records = [{"prompt": prompt_of(row)} for row in rows[::group]]
    elif job.trl == "DPO":
        settings["per_device_train_batch_size"] //= 2
        records = [{name: as_text(ids.tolist()) for name, ids in pair.items()} for pair in as_pairs(rows)]
    else:
        records = [{name: ids.tolist() for name, ids in row.items()} for row in rows]
    config = getattr(trl, f"{job.trl}Config")
    return getattr(trl, f"{job.trl}Trainer")(
        model=model,
        args=arguments_of(config, switches, **own, **settings),
        train_dataset=Dataset.from_list(records),
        processing_class=number_tokenizer(model.config.vocab_size) if tokenizer is None else tokenizer,
        **({"reward_funcs": Reward()} if job.trl == "GRPO" else {}),
    )
