import re

import pytest
import torch
from support import launches
from support.models import slow_unless
from test_example_finetune import REPOSITORY, run_python
from toolkit.architectures import ARCHITECTURES
from toolkit.builtin_text import builtin_tokenizer
from transformers import AutoModelForCausalLM


@pytest.fixture
def grpo():
    # Here and not at the top, so that collecting the other tests does not wait for TRL.
    import grpo

    return grpo


def test_the_rewards_check_the_last_number_and_count_digits(grpo):
    replies = ["12", [{"role": "assistant", "content": "5+7 = 12"}], "12 or 112", ""]
    assert grpo.correct(replies, ["12"] * 4) == [1, 1, 0, 0]
    assert grpo.digits(replies) == [1, 4 / 8, 5 / 9, 0]


def test_a_sum_is_a_chat_only_where_the_tokenizer_has_a_template(grpo):
    tokenizer = builtin_tokenizer(300)
    (chat,) = grpo.sums(1, tokenizer)
    tokenizer.chat_template = None
    (plain,) = grpo.sums(1, tokenizer)
    assert chat["prompt"] == [{"role": "user", "content": plain["prompt"]}]
    assert sum(map(int, re.findall(r"\d+", plain["prompt"]))) == int(plain["answer"])


def test_an_unknown_switch_is_refused(grpo, tmp_path):
    with pytest.raises(SystemExit, match=r"error: .*typo"):
        grpo.main(grpo.parse_options(["--without", "typo", "--output", str(tmp_path)]))


@pytest.mark.parametrize("architecture", [slow_unless(name == "llama", name) for name in ARCHITECTURES])
def test_a_step_runs_the_kernels_and_saves_the_model(architecture, grpo, tmp_path):
    words = ["--architecture", architecture, "--steps=1", "--reply-length=2", f"--output={tmp_path}"]
    with launches() as launched:
        trained = grpo.main(grpo.parse_options(words)).model
    assert sum(launched.values())
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert torch.equal(saved.lm_head.weight, trained.lm_head.weight.cpu())


@pytest.mark.slow
def test_it_learns_and_goes_on_from_the_folder_with_adapters(tmp_path):
    def digits(*words):
        output = run_python(REPOSITORY / "examples" / "grpo.py", *words, cwd=tmp_path)
        return [float(share) for share in re.search(r"  digits: (.+)", output)[1].split(" -> ")]

    shares = digits()
    assert shares[0] < 0.1 and shares[-1] > 0.5
    assert digits("--model=outputs/grpo/model", "--lora", "--steps=1")[0] > 0.5
    assert (tmp_path / "outputs/grpo/adapter/adapter_model.safetensors").is_file()
