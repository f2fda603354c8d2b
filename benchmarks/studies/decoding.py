"""The time of one decoding step: the difference of two `generate` calls, over that of their lengths."""

import gc
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import kernelgraft
from kernelgraft.commands.bench.timing.batches import rows_of
from kernelgraft.commands.bench.timing.training import in_nf4

from ..case import OURS
from ..jobs.contenders import Contender
from ..jobs.job import Job
from ..jobs.race import side_by_side
from ..jobs.tasks import Tell
from ..jobs.worker import workers
from ..models import random_model, with_lora
from ..timing import counted_replays

BATCHED = "generate_batch"
PEERS = Contender("eager", "eager"), Contender(BATCHED, "eager")
# The first is also the count of distinct prompts, and all that the peers run.
ROWS = (16, 1, 64, 256)
# New tokens: of a short call, and of the two calls whose times are subtracted.
SHORT, LENGTHS, PEERS_LENGTHS = 4, (32, 96), (8, 40)
# The two calls are repeated for this many seconds, and the fastest of each counts.
REPEAT_FOR = 0.8
BYTES_A_SECOND = 3e12
TIMEOUT = 120

# Generates so many tokens in each row, and returns how many each got.
Generate = Callable[[int], list[int]]


def model_of(job: Job) -> Any:
    """The job's model with its adapters. NF4 weights are quantised from memory, with no file between."""
    model = random_model(job.model.model_type, job.model.config)
    if job.nf4:
        weights = model.state_dict()
        model = type(model).from_pretrained(None, config=model.config, state_dict=weights, **in_nf4())
    return with_lora(model, **job.lora).eval()


def floor_ms(model: Any, cached_tokens: float) -> float:
    """The time to read the weights once, and the keys and values of so many tokens."""
    config = model.config
    # Of an embedding that is not the head, a step reads only its tokens' rows.
    unread = None if config.tie_word_embeddings else model.get_input_embeddings().weight
    weights = [weight for weight in model.parameters() if weight is not unread]
    scales = (weight.quant_state.absmax for weight in weights if hasattr(weight, "quant_state"))
    token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    read = sum(tensor.nbytes for tensor in chain(weights, scales)) + cached_tokens * token
    return 1e3 * read / BYTES_A_SECOND


def _generator(model: Any, prompts: list[Tensor], contender: Contender) -> Generate:
    """Samples as GRPO does. The end token lies outside the vocabulary, so no row stops early."""
    from transformers import GenerationConfig

    settings = {"do_sample": True, "top_k": 0, "use_cache": True, "pad_token_id": 0}
    settings["eos_token_id"] = model.config.vocab_size
    padded = pad_sequence(prompts, batch_first=True, padding_side="left").to(model.device)

    def generate(tokens: int) -> list[int]:
        with torch.autocast(model.device.type, torch.bfloat16):
            output = model.generate(
                input_ids=padded, attention_mask=(padded != 0).long(), max_new_tokens=tokens, **settings
            )
        return [len(row) - padded.shape[1] for row in output.cpu()]

    def generate_batch(tokens: int) -> list[int]:
        from transformers import ContinuousBatchingConfig

        # With shared blocks, a call would find its prompts in the cache of the call before it.
        batching = ContinuousBatchingConfig(
            use_cuda_graph=padded.is_cuda, allow_block_sharing=False,
            num_blocks=8 * len(prompts), max_batch_tokens=2048,
        )  # fmt: skip
        outputs = model.generate_batch(
            [prompt.tolist() for prompt in prompts], GenerationConfig(**settings), batching,
            persistent_manager=True, max_new_tokens=tokens,
        )  # fmt: skip
        return [len(output.generated_tokens) for output in outputs.values()]

    return generate_batch if contender.name == BATCHED else generate


def call_times(generate: Generate, lengths: tuple[int, int], repeat_for: float) -> dict[str, Any]:
    def call_ms(tokens: int) -> float:
        start = time.perf_counter()
        if (made := set(generate(tokens))) != {tokens}:
            raise RuntimeError(f"the rows got {sorted(made)} new tokens, and not {tokens}")
        return 1e3 * (time.perf_counter() - start)

    fewer, more = lengths
    # The short calls go first, while no long one has left its graphs.
    found: dict[str, Any] = {"short_calls_ms": [call_ms(SHORT), call_ms(SHORT)]}
    with counted_replays() as replays:
        found |= {"first_long_call_ms": call_ms(more), "first_long_call_replays": replays()}
    call_ms(fewer)
    pairs: list[tuple[float, float]] = []
    while not pairs or sum(map(sum, pairs)) < 1e3 * repeat_for:
        pairs.append((call_ms(fewer), call_ms(more)))
    shorter, longer = map(min, zip(*pairs, strict=True))
    return found | {"ms": (longer - shorter) / (more - fewer), "long_call_ms": longer, "pairs_ms": pairs}


def measure(
    tell: Tell, job: Job, contender: Contender, counts: Sequence[int], lengths: tuple[int, int]
) -> None:
    model, found = model_of(job), {}
    if contender.method == OURS:
        kernelgraft.apply_kernels(model, **contender.switches)
    # `generate_batch` ends each call with a collection, which need not walk the libraries' objects.
    gc.freeze()
    (distinct,) = rows_of(replace(job.prompts, rows=ROWS[0]), 1, model.config.vocab_size)
    for count in counts:
        prompts = [distinct[index * len(distinct) // count]["input_ids"] for index in range(count)]
        cached = sum(map(len, prompts)) + count * sum(lengths) / 2
        times = call_times(_generator(model, prompts, contender), lengths, REPEAT_FOR)
        found[str(count)] = times | {"floor_ms": floor_ms(model, cached)}
        tell({"rows": found})
    if contender.method == OURS:
        tell({"report": str(kernelgraft.report(model))})


def token_times(job: Job, peers: Sequence[Contender] = ()) -> dict[str, dict[str, Any]]:
    """By weights and contender, on the model and prompts of a GRPO job. Each runs in its own process."""
    ours = Contender(OURS, OURS)
    jobs = {"LoRA": job, "QLoRA": replace(job, nf4=True)}
    runs = [(name, ours, ROWS, LENGTHS) for name in jobs]
    runs += [("LoRA", peer, ROWS[:1], PEERS_LENGTHS) for peer in peers]
    rehearsals = {
        f"rehearsing {name}, {rows} rows": (ours, measure, (jobs[name].shallow(), ours, [rows], LENGTHS))
        for name in jobs
        for rows in ROWS
    }
    found: dict[str, dict[str, Any]] = {name: {} for name in jobs}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        workers(Path(folder), TIMEOUT) as start,
    ):
        waiting = [start(contender) for _, contender, *_ in runs]
        side_by_side(rehearsals, start, os.cpu_count() or 1)
        for worker in waiting:
            worker.wait_for_imports()
        for (name, contender, *sizes), worker in zip(runs, waiting, strict=True):
            found[name][contender.name] = result = worker.run(measure, jobs[name], contender, *sizes)
            times = {rows: round(times["ms"], 2) for rows, times in result.get("rows", {}).items()}
            print(f"{name}, {contender.name}: ms a token {times} {result.get('error', '')[:300]}", flush=True)
    return found
