"""Runs each Python snippet of the manual. The names that it leaves undefined get tiny models and data."""

import contextlib
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from support import DEVICE, ON_GPU
from toolkit.builtin_text import builtin_tokenizer

import kernelgraft
from kernelgraft.patching.table import ARCHITECTURES

ROOT = Path(__file__).parents[2]
SNIPPETS = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
]
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 300, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXTS = ["A scion.", "The rootstock of a pear."]


class UnitScale(torch.nn.RMSNorm):
    pass


class MyConfig(transformers.LlamaConfig):
    model_type = "my_model_type"


class MyModelForCausalLM(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.norm = UnitScale(config.hidden_size, eps=1e-6)


@pytest.fixture(scope="module")
def tokenizer():
    return builtin_tokenizer(TEXT["vocab_size"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tokenizer):
    text, multimodal = tmp_path_factory.mktemp("text"), tmp_path_factory.mktemp("multimodal")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)).save_pretrained(text)
    tokenizer.save_pretrained(text)
    config = transformers.LlavaConfig(text_config=TEXT, vision_config=SIZES | {"image_size": 32})
    transformers.LlavaForConditionalGeneration(config).save_pretrained(multimodal)
    return {"name": str(text), "multimodal_name": str(multimodal)}


@pytest.fixture
def given(folders, tokenizer):
    """What a reader is taken to have."""
    import datasets

    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(TEXTS).input_ids]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    turns = [[{"role": "user", "content": "What?"}, {"role": "assistant", "content": text}] for text in TEXTS]
    pair = {"prompt": ["What?"], "chosen": TEXTS[:1], "rejected": TEXTS[1:]}
    return folders | {
        **{
            name: tiny(transformers.LlamaForCausalLM, transformers.LlamaConfig)
            for name in ("model", "reference")
        },
        **{name: dict(collator(rows).to(DEVICE)) for name in ("batch", "chosen", "rejected")},
        "my_model": tiny(MyModelForCausalLM, MyConfig),
        "tokenizer": tokenizer,
        "dataset": rows,
        "collator": collator,
        "chats": datasets.Dataset.from_dict({"messages": turns}),
        "preferences": datasets.Dataset.from_dict(pair),
    }


def tiny(model_class, config_class):
    return model_class(config_class(**TEXT)).to(DEVICE)


@pytest.fixture(autouse=True)
def _one_step_on_any_device(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    finish = transformers.TrainingArguments.__post_init__

    def shortened(self):
        self.max_steps, self.use_cpu, self.save_strategy = 1, not ON_GPU, "no"
        finish(self)

    monkeypatch.setattr(transformers.TrainingArguments, "__post_init__", shortened)


@pytest.fixture(autouse=True)
def _later_models_stay_unpatched(monkeypatch):
    """A call with no model would otherwise patch the models of the tests that follow."""
    with contextlib.ExitStack() as undoing:
        undoing.enter_context(mock.patch.dict(ARCHITECTURES))

        def undone_later(apply):
            def call(*model, **switches):
                patch = apply(*model, **switches)
                return patch if model else undoing.enter_context(patch)

            return call

        for name in (name for name in kernelgraft.__all__ if name.startswith("apply_kernels")):
            monkeypatch.setattr(kernelgraft, name, undone_later(getattr(kernelgraft, name)))
        yield


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_runs(code, given):
    exec(code, given | {"__name__": __name__})


def test_the_snippets_were_found():
    assert len(SNIPPETS) > 15
