"""What is learnt under real models' chat templates, which are read from TRL's package."""

import itertools
import re
from pathlib import Path

import pytest
from toolkit.builtin_text import builtin_tokenizer
from toolkit.data import Chat, DataError, read_records
from toolkit.sequences import IGNORED, Sequences

SAMPLES = Path(__file__).parents[2] / "examples" / "data"
TEMPLATES = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
SPECIAL = re.compile(r"<\|\w+\|?>|<\w+\|>|<\w+_of_\w+>|</?think>|</s>")
# The token at which each model stops after an answer, and after a tool call.
STOPS = {
    "qwen3": ("<|im_end|>", "<|im_end|>"),
    "qwen3_5_think": ("<|im_end|>", "<|im_end|>"),
    "gptoss": ("<|return|>", "<|call|>"),
    "glm4moe": ("<|user|>", "<|observation|>"),
    "glm4_7": ("<|user|>", "<|observation|>"),
    "nemotron_3_nano": ("<|im_end|>", "<|im_end|>"),
    "gemma4": ("<turn|>", "<|tool_response>"),
    "gemma3": ("<end_of_turn>", None),
    "phi3_5": ("<|end|>", None),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>"),
    "mistral_nemo": ("<|eos|>", None),
    "llava_next": ("</s>", None),
}
THINKING = ["qwen3", "qwen3_5_think", "gptoss", "glm4moe", "glm4_7", "nemotron_3_nano"]
CHAT = [
    {"role": "system", "content": "RULES"},
    {"role": "user", "content": "FIRST QUESTION"},
    {"role": "assistant", "content": "First answer.", "reasoning_content": "First thought."},
    {"role": "user", "content": "SECOND QUESTION"},
    {"role": "assistant", "content": "Second answer.", "reasoning_content": "Second thought."},
]
TOOL_CHAT, CORRECTION = read_records(str(SAMPLES / "tools.jsonl"), [])


def learn(name, chat):
    """Each learnt stretch of text with the text before it, the notes, and the tokenizer."""
    tokenizer, file = builtin_tokenizer(260), TEMPLATES / f"{name}.jinja"
    if not file.exists():
        pytest.skip(f"this release of TRL has no {file.name}")
    tokenizer.chat_template = file.read_text()
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(tokenizer.chat_template))), special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": "<|eos|>"})
    made, replies = Sequences(tokenizer, 9999).add([chat]), []
    for row in made.rows:
        for learnt, group in itertools.groupby(enumerate(row["labels"]), lambda item: item[1] != IGNORED):
            places, labels = zip(*group, strict=True)
            if learnt:
                replies.append((tokenizer.decode(row["input_ids"][: places[0]]), tokenizer.decode(labels)))
    return replies, made.notes, tokenizer


@pytest.mark.parametrize("name", STOPS)
def test_only_the_replies_are_learnt_each_with_its_stop_token(name):
    replies, _, _ = learn(name, Chat(CHAT))
    for (prompt, reply), word in zip(replies, ("First", "Second"), strict=True):
        assert "RULES" in prompt and f"{word.upper()} QUESTION" in prompt
        assert "RULES" not in reply and "QUESTION" not in reply
        assert reply.partition(f"{word} answer.")[2].strip() == STOPS[name][0]


@pytest.mark.parametrize("name", THINKING)
def test_each_reply_keeps_its_thought_and_follows_the_prompt_of_generation(name):
    replies, notes, tokenizer = learn(name, Chat(CHAT))
    for (prompt, reply), word, turns in zip(replies, ("First", "Second"), (2, 4), strict=True):
        assert f"{word} thought." in reply
        assert prompt == tokenizer.apply_chat_template(
            CHAT[:turns], tokenize=False, add_generation_prompt=True
        )
    assert notes == ["split 1 record (line 1) at replies that the chat template rewrites in later turns"]


@pytest.mark.parametrize("name", THINKING)
def test_a_reply_that_is_marked_as_bad_is_not_learnt(name):
    ((prompt, reply),), notes, _ = learn(name, CORRECTION)
    assert "Yes." in prompt and "Yes." not in reply
    assert re.search(r"7 times 13.*No\.", reply, re.DOTALL) and notes == []


@pytest.mark.parametrize("name", [name for name, (_, stop) in STOPS.items() if stop])
def test_tool_calls_are_learnt_and_tools_and_results_are_not(name):
    ((prompt, call), (history, answer)), _, _ = learn(name, TOOL_CHAT)
    assert "The lowest temperature." in prompt and "-2" in history
    assert "forecast" in call and "Kent" in call and call.endswith(STOPS[name][1])
    assert '\\"' not in call and '"1"' not in call
    assert answer.endswith(f"Yes, so cover the grafts.{STOPS[name][0]}") and "-2" not in call + answer


def test_what_a_template_leaves_out_is_named():
    turns = [*CHAT[:2], {"role": "tool", "content": "RESULT"}, CHAT[2] | {"mood": "calm"}]
    _, notes, _ = learn("phi3_5", Chat(turns, TOOL_CHAT.tools, line=5))
    assert notes == [
        f"the chat template leaves out {name!r}, or some of it, in 1 record (line 5)"
        for name in ("content", "mood", "reasoning_content", "tools")
    ]


@pytest.mark.parametrize("name", ["gemma3", "phi3_5"])
def test_a_template_that_drops_tool_calls_stops_the_run(name):
    with pytest.raises(DataError, match=r"line 1: .*leaves out 'tool_calls'"):
        learn(name, TOOL_CHAT)
