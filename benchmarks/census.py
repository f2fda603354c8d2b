"""python -m benchmarks.census [TYPE ...]: which of Transformers' model types run on our kernels.

For each causal, image-text and encoder type, it patches the default config's model without weights. It then
trains a shrunken model for a step, patched and unpatched, and counts the kernels that ran. Without types, it
takes them all and rewrites docs/reference/models.md. It fails if a patched model is wrong or breaks.
"""

import argparse
import copy
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

# Some types would look for a kernel on the Hub.
os.environ.setdefault("HF_HUB_OFFLINE", "1")
if __name__ == "__main__" and not torch.accelerator.is_available():
    # Triton reads this when it is first imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")

import transformers
from transformers.models.auto import modeling_auto

import kernelgraft
from kernelgraft.graft.libraries.configs import shrunken_config, small_model
from kernelgraft.graft.records import SWITCHED_OFF
from kernelgraft.kernels.runtime import device as hardware
from kernelgraft.kernels.runtime.device import kernel_device
from kernelgraft.kernels.runtime.launch import uncounted
from kernelgraft.patching.report import Entry
from kernelgraft.patching.table import NothingToSwap
from kernelgraft.swaps.attention.rope_convention import NOTHING_ROTATED
from kernelgraft.swaps.kinds import Kind, classify
from kernelgraft.swaps.mlp import ONE_BY_ONE

from .census_configs import config_of
from .census_graphs import decodes, replays
from .census_images import fit_tower, with_images
from .present import table
from .publish import ROOT, with_tables

PAGE = "docs/reference/models.md"
CAUSAL, IMAGE_TEXT, MASKED, CLASSIFIER = "causal", "image-text", "masked", "classifier"
# The classes by head and type. A type is examined with the first head that suits its default config.
HEADS = {
    IMAGE_TEXT: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MASKED: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    CLASSIFIER: modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
TYPES = sorted(set().union(*HEADS.values()))
# Each part's switch, and the kernels of which one must have run.
PARTS = {
    "norm": ("norm_backward",),
    "activation": ("swiglu_backward", "relu_squared_backward"),
    "rope": ("rope",),
    "experts": ("experts_collect",),
    "fused_loss": ("cross_entropy",),
}
# The kinds of module that show a model to have the part.
KINDS = {"rope": Kind.ROTARY_EMBEDDING, "experts": Kind.EXPERTS, "activation": Kind.MLP}
# A layer without positions has no RoPE, and an MLP whose layers are called one by one has its kernel.
HARMLESS_REASONS = (NOTHING_ROTATED, ONE_BY_ONE.format(""))
ALL, SOME, NONE, ABSENT = "yes", "some", "no", ""
LENGTHS = 21, 9


@dataclass
class Finding:
    model_type: str
    head: str = ""
    parts: dict[str, str] = field(default_factory=dict)
    # How much of its vision tower is on our kernels. Empty if its batch had no image.
    tower: str = ABSENT
    unpads: bool = False
    replays: bool = False
    decodes: bool = False
    launches: int = 0
    # Why the unpatched model could not be built or trained.
    untested: str = ""
    fault: str = ""
    left: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if self.fault or self.untested:
            state = f"WRONG: {self.fault}" if self.fault else f"untested: {self.untested}"
        else:
            gains = {
                f"tower: {self.tower}": self.tower,
                "drops padding": self.unpads,
                "replays": self.replays,
                "decodes": self.decodes,
            }
            state = ", ".join(["whole" if self.is_whole else str(self.parts), *filter(gains.get, gains)])
        return "\n    ".join([f"{self.model_type}: {state}", *self.left])

    @property
    def is_whole(self) -> bool:
        """An encoder's loss does not count: only that on the next token is fused."""
        parts = self.parts | ({"fused_loss": ALL} if self.head in (MASKED, CLASSIFIER) else {})
        return parts.get("fused_loss") == ALL and set(parts.values()) <= {ALL, ABSENT} and not self.fault


def _head_of(model_type: str, config: Any) -> str:
    heads = [head for head, classes in HEADS.items() if model_type in classes]
    has_decoder = getattr(config, "is_decoder", False) or config.is_encoder_decoder
    return CAUSAL if has_decoder and heads[:2] == [MASKED, CAUSAL] else heads[0]


def _batch(model: Any, head: str) -> dict[str, Any]:
    tokens = torch.randint(3, 100, (len(LENGTHS), max(LENGTHS)), generator=torch.Generator().manual_seed(0))
    real = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    batch = {"input_ids": tokens, "attention_mask": real.long(), "labels": tokens.masked_fill(~real, -100)}
    if head == CLASSIFIER:
        batch["labels"] = tokens[:, 0] % 2
    batch = {name: value.to(model.device) for name, value in batch.items()}
    return batch | ({"use_cache": False} if head in (CAUSAL, IMAGE_TEXT) else {})


def _entries(model: Any, in_tower: bool) -> list[Entry]:
    """The report's entries for the text model and its head, or for the towers and projectors around it."""
    found, config = kernelgraft.report(model), model.config
    texts = [
        f"{path}."
        for path, module in model.named_modules()
        if vars(module).get("config") is config.get_text_config(decoder=True)
    ]

    def is_outside(entry: Entry) -> bool:
        is_text = any(f"{path}.".startswith(tuple(texts)) for path in entry.modules)
        return bool(entry.modules) and not (is_text or "." in texts or entry.switch == "fused_loss")

    return [entry for entry in (*found.swapped, *found.left) if is_outside(entry) == in_tower]


def _share(switches: Sequence[str], entries: list[Entry], launched: Counter[str]) -> str:
    entries = [entry for entry in entries if entry.switch in switches]
    swapped = [entry for entry in entries if entry.reason is None]
    left = [entry for entry in entries if entry.reason and not entry.reason.startswith(HARMLESS_REASONS)]
    kernels = [kernel for switch in switches for kernel in PARTS.get(switch, ())]
    if not any(launched[f"{kernel}_kernel"] for kernel in kernels) or not swapped:
        return NONE if swapped or left else ABSENT
    return SOME if left or any(entry.fallbacks for entry in swapped) else ALL


def _has_unproposed(switch: str, model: Any) -> bool:
    """Parts that the report is silent on, since nothing was proposed for them."""
    # Every one of these types has a loss.
    return switch == "fused_loss" or KINDS.get(switch) in map(classify, model.get_decoder().modules())


def _patched_step(full: Any, small: Any, batch: dict[str, Any], finding: Finding) -> None:
    for model in (full, small):
        kernelgraft.apply_kernels(model)
    with uncounted() as launched:
        small(**batch).loss.backward()
    small.zero_grad()
    reports = [kernelgraft.report(model) for model in (full, small)]
    of_text, of_towers = (_entries(full, side) + _entries(small, side) for side in (False, True))
    if "pixel_values" in batch:
        share = _share(("norm", "activation", "rope", "attention"), of_towers, launched)
        finding.tower = share or NONE
    for switch in PARTS:
        share = _share([switch], of_text, launched)
        is_missed = share == ABSENT and _has_unproposed(switch, small)
        finding.parts[switch] = NONE if is_missed else share
    finding.launches = launched.total()
    finding.unpads = any(entry.switch == "unpad" and "dropped" in entry.detail for entry in reports[1].step)
    entries = [entry for found in reports for entry in (*found.left, *found.swapped, *found.step)]
    finding.left = sorted(
        {
            str(e).replace("\n", " ")
            for e in entries
            if (e.reason or e.fallbacks) and e.reason != SWITCHED_OFF.reason
        }
    )
    if not (verdict := kernelgraft.verify(small, batch)):
        finding.fault = str(verdict)
    finding.replays = replays(small, batch)
    finding.decodes = finding.head in (CAUSAL, IMAGE_TEXT) and decodes(small, batch)


def examine(model_type: str) -> Finding:
    finding = Finding(model_type)
    if hardware.INTERPRETED:
        # Attention runs on its kernels, as on a GPU.
        hardware.lacks_fast_dots = lambda device, dtype: not hardware.has_kernels(device)
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            config = config_of(model_type)
            finding.head = _head_of(model_type, config)
            cls = getattr(transformers, HEADS[finding.head][model_type])
            with torch.device("meta"):
                full = cls(config)
            shrunken = shrunken_config(full.config)
            fit_tower(shrunken)
            small = small_model(cls, shrunken).to(kernel_device()).train()
            batch = _batch(small, finding.head)
            batch = with_images(copy.deepcopy(small), batch) or batch
            if not copy.deepcopy(small)(**batch).loss.isfinite():
                raise ValueError("its loss is not finite")
        except Exception as error:
            finding.untested = f"{type(error).__name__}: {error}"
            return finding
        try:
            _patched_step(full, small, batch, finding)
        except NothingToSwap:
            finding.parts = dict.fromkeys(PARTS, NONE)
        except Exception as error:
            finding.fault = f"{type(error).__name__}: {error}"
    return finding


def blocks_of(findings: list[Finding]) -> dict[str, str]:
    tested = [found for found in findings if not found.untested]
    rows = (
        [
            f"`{f.model_type}`",
            f.head,
            *(f.parts.get(s, "") for s in PARTS),
            f.tower,
            "yes" * f.unpads,
            "yes" * f.replays,
            "yes" * f.decodes,
            "**wrong**" if f.fault else str(f.launches),
        ]
        for f in tested
    )
    untested = ", ".join(f"`{found.model_type}`" for found in findings if found.untested)
    return {
        "census": (
            f"Transformers {transformers.__version__} has {len(findings)} causal, image-text and encoder "
            f"types. {len(tested)} were tested, {sum(bool(f.tower) for f in tested)} of them with images. "
            f"**{sum(f.is_whole for f in tested)}** have all their text model's norms, MLPs, RoPE and "
            "experts on our kernels, and any next-token loss. "
            f"{sum(f.unpads for f in tested)} drop their padding, and {sum(f.replays for f in tested)} "
            f"replay their layers{'' if torch.cuda.is_available() else ' in an imitation of CUDA graphs'}. "
            f"{sum(f.decodes for f in tested)} decode from graphs. "
            f"{sum(bool(f.fault) for f in tested)} gave a wrong loss, gradient or logit, or broke."
        ),
        "types": table(
            [
                "Type",
                "Head",
                "Norms",
                "MLPs",
                "RoPE",
                "Experts",
                "Loss",
                "Tower",
                "Drops padding",
                "Replays",
                "Decodes",
                "Launches",
            ],
            rows,
        ),
        "untested": f"{untested}.",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.census", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 8))
    options = parser.parse_args()
    if unknown := set(options.types).difference(TYPES):
        raise SystemExit(
            f"error: no causal, image-text or encoder type is called {', '.join(sorted(unknown))}"
        )
    findings = []
    with multiprocessing.get_context("spawn").Pool(options.processes, torch.set_num_threads, (1,)) as pool:
        for found in pool.imap(examine, options.types or TYPES):
            findings.append(found)
            print(found, flush=True)
    blocks = blocks_of(findings)
    print(blocks["census"])
    if not options.types:
        (ROOT / PAGE).write_text(with_tables((ROOT / PAGE).read_text(), blocks))
    sys.exit(any(found.fault for found in findings))


if __name__ == "__main__":
    main()
