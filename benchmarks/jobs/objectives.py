"""What a job trains for: its model's head, its labels and its loss."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelgraft.commands.bench.timing.batches import Row, right_padded

TEMPERATURE = 0.05


@dataclass(frozen=True)
class Objective:
    description: str = ""
    # Transformers' auto class. The default is the model with its language head.
    auto_class: str | None = None
    peft_task: str = "CAUSAL_LM"
    collate: Callable[[list[Row]], Row] = right_padded
    # Takes the model and a batch, in place of Trainer's `compute_loss`.
    loss: Callable[[Any, Row], Tensor] | None = None
    # Keywords of `TrainingArguments`.
    settings: dict[str, Any] = field(default_factory=dict)


def unlabelled(rows: list[Row]) -> Row:
    return {name: tensor for name, tensor in right_padded(rows).items() if name != "labels"}


def with_two_classes(rows: list[Row]) -> Row:
    return unlabelled(rows) | {"labels": torch.stack([row["input_ids"][-1] % 2 for row in rows])}


def cross_entropy_by_row(model: Any, batch: Row) -> Tensor:
    labels = batch.pop("labels")
    rows = zip(model(**batch).logits, labels, strict=True)
    return torch.stack([F.cross_entropy(logits[:-1].float(), target[1:]) for logits, target in rows]).mean()


def contrastive_loss(model: Any, batch: Row) -> Tensor:
    """InfoNCE on each row's last token. Neighbouring rows are a query and its document."""
    hidden = model(**batch).last_hidden_state
    rows = torch.arange(len(hidden), device=hidden.device)
    pooled = F.normalize(hidden[rows, batch["attention_mask"].sum(1) - 1].float(), dim=-1)
    scores = pooled[::2] @ pooled[1::2].T / TEMPERATURE
    return F.cross_entropy(scores, rows[: len(scores)])


NEXT_TOKEN = Objective()
OWN_LOSS = Objective("cross-entropy by row in `compute_loss`", loss=cross_entropy_by_row)
SMOOTHING = Objective("label smoothing 0.1", settings={"label_smoothing_factor": 0.1})
CLASSIFICATION = Objective(
    "sequence classification", "AutoModelForSequenceClassification", "SEQ_CLS", with_two_classes
)
EMBEDDING = Objective(
    "last-token pooling, contrastive loss", "AutoModel", "FEATURE_EXTRACTION", unlabelled, contrastive_loss
)
