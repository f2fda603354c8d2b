"""Encoders that sentence-transformers trains, with its own trainer, pooling and contrastive loss."""

import dataclasses

import pytest
import tokenizers
import transformers
from datasets import Dataset
from support import DEVICE
from support.graphs import dropped
from support.models import BERT, MODERNBERT, PAD, VOCABULARY, slow_unless
from support.older import skip_if_it_keeps_its_padding
from support.runs import assert_same_runs, outcome_of
from support.steps import records
from support.training import arguments

import kernelgraft

library = pytest.importorskip("sentence_transformers", reason="sentence-transformers is not installed")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TEXTS = [bytes(record["input_ids"]).decode() for record in records(16)]


@dataclasses.dataclass
class Arguments(kernelgraft.KernelgraftArguments, library.SentenceTransformerTrainingArguments):
    pass


def save_tokenizer(folder):
    """A token for each character."""
    words = {chr(code): code for code in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=chr(PAD)).save_pretrained(
        folder
    )


@pytest.mark.parametrize("row", [slow_unless(row is MODERNBERT, row) for row in (BERT, MODERNBERT)], ids=repr)
def test_training_drops_the_padding_and_matches_the_unpatched_run(row, tmp_path):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    skip_if_it_keeps_its_padding(row)

    def run(version):
        folder = tmp_path / f"model-{version}"
        version.nudged(row.build(transformers.AutoModel, **row.shallow)).save_pretrained(folder)
        save_tokenizer(folder)
        # A plain checkpoint gets mean pooling.
        model = library.SentenceTransformer(str(folder), device=DEVICE)
        trainer = library.SentenceTransformerTrainer(
            model,
            arguments(
                tmp_path / str(version), kind=Arguments, **version.settings(per_device_train_batch_size=4)
            ),
            Dataset.from_dict({"anchor": TEXTS[::2], "positive": TEXTS[1::2]}),
            loss=MultipleNegativesRankingLoss(model),
        )
        trainer.train()
        if version.patched:
            assert dropped(model), kernelgraft.report(model)
        return outcome_of(trainer) | {"embeddings": model.encode(TEXTS, convert_to_tensor=True)}

    assert_same_runs(row, run)
