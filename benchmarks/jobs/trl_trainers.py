"""A job's rows, given to TRL's trainers. What the job does not set is left at TRL's defaults."""

from collections.abc import Mapping
from typing import Any

import torch

from kernelgraft.commands.bench.timing.batches import IGNORED, SPECIAL_TOKENS, Row
from kernelgraft.commands.bench.timing.training import arguments_of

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


def _tokenizer(vocabulary: int) -> Any:
    """Reads each token from its number, since DPO takes its data as text."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({_word(token): token for token in range(vocabulary)}, WORDS[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL_TOKENS)


def trl_trainer(
    kind: str,
    model: Any,
    tokenizer: Any,
    rows: list[Row],
    switches: Mapping[str, Any] | None,
    **settings: Any,
) -> Any:
    import trl
    from datasets import Dataset

    records: list[dict[str, Any]]
    if kind == "DPO":
        settings["per_device_train_batch_size"] //= 2
        records = [
            {name: "".join(f" {_word(token)}" for token in ids.tolist()) for name, ids in pair.items()}
            for pair in as_pairs(rows)
        ]
    else:
        records = [{name: ids.tolist() for name, ids in row.items()} for row in rows]
    config = getattr(trl, f"{kind}Config")
    return getattr(trl, f"{kind}Trainer")(
        model=model,
        args=arguments_of(config, switches, max_length=None, dataset_num_proc=1, **settings),
        train_dataset=Dataset.from_list(records),
        processing_class=_tokenizer(model.config.vocab_size) if tokenizer is None else tokenizer,
    )
