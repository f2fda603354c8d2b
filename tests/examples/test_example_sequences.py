import pytest
from toolkit.builtin_text import builtin_tokenizer
from toolkit.data import Chat, DataError, Pair, Text
from toolkit.sequences import IGNORED, make_sequences, pad_batch

CHAT = Chat(
    [
        {"role": role, "content": content}
        for role, content in [("user", "One?"), ("assistant", "Yes"), ("user", "Two?"), ("assistant", "No")]
    ],
    line=7,
)


@pytest.fixture
def tokenizer():
    return builtin_tokenizer(300)


def learnt_text(sequence, tokenizer):
    return tokenizer.decode([label for label in sequence["labels"] if label != IGNORED])


def test_every_process_learns_the_same_tokenizer():
    assert builtin_tokenizer(32768).get_vocab() == builtin_tokenizer(32768).get_vocab()


def test_text_is_packed_without_loss(tokenizer):
    sequences, notes = make_sequences([Text("Doyenné du Comice"), Text("a pear")], tokenizer, 8)
    stream = [token for sequence in sequences for token in sequence["labels"]]
    assert tokenizer.decode(stream) == "Doyenné du Comice<|end|>a pear<|end|>"
    assert {len(sequence["input_ids"]) for sequence in sequences[:-1]} == {8}
    assert notes == []


def test_only_replies_are_learnt(tokenizer):
    (chat, pair), notes = make_sequences([CHAT, Pair("Fruit?", "Poiré")], tokenizer, 99)
    assert tokenizer.decode(chat["input_ids"]) == tokenizer.apply_chat_template(CHAT.messages, tokenize=False)
    assert learnt_text(chat, tokenizer) == " Yes<|end|> No<|end|>"
    assert learnt_text(pair, tokenizer) == " Poiré<|end|>"
    assert notes == []


def test_without_a_chat_template(tokenizer):
    tokenizer.chat_template = None
    (pair,), _ = make_sequences([Pair("Fruit?", "Pear")], tokenizer, 99)
    assert tokenizer.decode(pair["input_ids"]) == "Fruit?\nPear<|end|>"
    assert learnt_text(pair, tokenizer) == "Pear<|end|>"
    assert len(pair["labels"]) == len(pair["input_ids"])
    with pytest.raises(DataError, match=r"line 7: .*no chat template"):
        make_sequences([CHAT], tokenizer, 99)


def test_a_template_that_refuses_the_chat(tokenizer):
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(DataError, match=r"line 7: .*roles must alternate"):
        make_sequences([CHAT], tokenizer, 99)


def test_a_template_that_rewrites_earlier_turns_is_noted(tokenizer):
    tokenizer.chat_template = "{% for turn in messages %}{{ loop.revindex ~ turn.content }}{% endfor %}"
    (chat,), (note,) = make_sequences([CHAT], tokenizer, 99)
    assert chat["labels"] == chat["input_ids"]
    assert note.startswith("prompts count towards the loss in 1 record (line 7)")


def test_long_records_are_counted(tokenizer):
    long_reply, long_prompt = Pair("a", "word " * 50, line=2), Pair("word " * 50, "a", line=3)
    (sequence,), notes = make_sequences([long_reply, long_prompt], tokenizer, 32)
    assert len(sequence["input_ids"]) == len(sequence["labels"]) == 32
    assert notes == [
        "truncated 1 record (line 2) to --sequence-length 32",
        "skipped 1 record (line 3) whose prompt alone fills --sequence-length 32",
    ]
    with pytest.raises(DataError, match=r"line 3: .*--sequence-length 32"):
        make_sequences([long_prompt], tokenizer, 32)


def test_padding_is_told_from_a_real_end_token():
    batch = pad_batch(
        [{"input_ids": [5, 6, 2], "labels": [5, 6, 2]}, {"input_ids": [7, 2], "labels": [7, 2]}], 2
    )
    assert batch["input_ids"].tolist() == [[5, 6, 2], [7, 2, 2]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]
    assert batch["labels"].tolist() == [[5, 6, 2], [7, 2, IGNORED]]
