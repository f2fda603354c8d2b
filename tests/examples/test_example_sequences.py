import tracemalloc

import pytest
from tokenizers import processors
from toolkit.builtin_text import builtin_tokenizer
from toolkit.data import Chat, DataError, Pair, Text
from toolkit.sequences import IGNORED, Sequences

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


@pytest.fixture
def work(tokenizer, monkeypatch):
    """The characters that each call of the tokenizer was given, and the turns in each rendering of a chat."""
    counts = {"characters": [], "turns": []}

    def count(method, name):
        original = getattr(type(tokenizer), method)

        def counted(self, given, *more, **options):
            counts[name].append(len(given))
            return original(self, given, *more, **options)

        monkeypatch.setattr(type(tokenizer), method, counted)

    count("__call__", "characters")
    count("apply_chat_template", "turns")
    return counts


def make_sequences(records, tokenizer, limit, **options):
    made = Sequences(tokenizer, limit, **options).add(records)
    return list(made), made.notes


def long_chat(replies):
    """The user says what the assistant then says, so a search for a reply would find the prompt."""
    turns = [{"role": role, "content": f"No {n}"} for n in range(replies) for role in ("user", "assistant")]
    return Chat([{"role": "system", "content": "Repeat."}, *turns])


def learnt_text(sequence, tokenizer):
    return tokenizer.decode([label for label in sequence["labels"] if label != IGNORED])


def test_every_process_learns_the_same_tokenizer():
    assert builtin_tokenizer(32768).get_vocab() == builtin_tokenizer(32768).get_vocab()


def test_text_is_packed_without_loss(tokenizer):
    sequences, notes = make_sequences([Text("Doyenné du Comice"), Text("a pear")], tokenizer, 8)
    stream = [token for sequence in sequences for token in sequence["labels"]]
    assert tokenizer.decode(stream) == "Doyenné du Comice<|end|>a pear<|end|>"
    assert {len(sequence["input_ids"]) for sequence in list(sequences)[:-1]} == {8}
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


def test_replies_that_cannot_be_found_stop_the_run_and_the_flag_learns_everything(tokenizer):
    tokenizer.chat_template = "{% for turn in messages | reverse %}{{ turn.content + eos_token }}{% endfor %}"
    with pytest.raises(DataError, match=r"line 7: .*cannot be found.*--train-on-prompts"):
        make_sequences([CHAT], tokenizer, 99)
    (chat,), notes = make_sequences([Pair("One?", "Yes")], tokenizer, 99, learn_prompts=True)
    assert learnt_text(chat, tokenizer) == "Yes<|end|>One?<|end|>"
    assert notes == []


def test_a_reply_of_weight_zero_is_read_and_not_learnt(tokenizer):
    turns = [turn | {"weight": int(turn["content"] != "Yes")} for turn in CHAT.messages]
    (chat,), notes = make_sequences([Chat(turns)], tokenizer, 99)
    assert "Yes" in tokenizer.decode(chat["input_ids"])
    assert (learnt_text(chat, tokenizer), notes) == (" No<|end|>", [])


def test_a_chat_may_open_with_a_reply(tokenizer):
    (chat,), _ = make_sequences([Chat(CHAT.messages[1:])], tokenizer, 99)
    assert learnt_text(chat, tokenizer) == " Yes<|end|> No<|end|>"


def test_a_template_without_special_tokens_learns_the_end_token(tokenizer):
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }};{% endfor %}"
    rows, _ = make_sequences([CHAT], tokenizer, 99)
    assert [learnt_text(row, tokenizer) for row in rows] == ["Yes;<|end|>", "No;<|end|>"]


def test_long_records_are_counted(tokenizer):
    long_reply, long_prompt = Pair("a", "word " * 50, line=2), Pair("word " * 50, "a", line=3)
    (sequence,), notes = make_sequences([long_reply, long_prompt], tokenizer, 32)
    assert len(sequence["input_ids"]) == len(sequence["labels"]) == 32
    assert notes == [
        "truncated 1 record (line 2) to --sequence-length 32",
        "skipped a reply in 1 record (line 3), whose prompt fills --sequence-length 32",
    ]
    with pytest.raises(DataError, match=r"nothing is left.*line 3.*--sequence-length 32"):
        make_sequences([long_prompt], tokenizer, 32)


@pytest.mark.parametrize("template", ["$A", "<|begin|> $A", "<|begin|> $A <|end|>"])
def test_a_long_text_is_tokenised_in_pieces_to_the_same_tokens(tokenizer, work, template):
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[("<|begin|>", 1), ("<|end|>", 2)]
    )
    text = "The   Doyenné du Comice,\n\n  in the autumn. " * 2000
    sequences, _ = make_sequences([Text(text)], tokenizer, 64)
    assert max(work["characters"]) < 20_000 and sum(work["characters"]) < len(text) + 10
    whole = [1] * ("begin" in template) + tokenizer(text, add_special_tokens=False).input_ids + [2]
    assert [token for sequence in sequences for token in sequence["input_ids"]] == whole


def test_a_long_text_without_spaces_loses_nothing(tokenizer, work):
    text = "接ぎ木。" * 12_000
    sequences, _ = make_sequences([Text(text)], tokenizer, 1024)
    assert max(work["characters"]) < 20_000
    assert (
        tokenizer.decode([token for sequence in sequences for token in sequence["labels"]])
        == text + "<|end|>"
    )


def test_a_token_is_held_in_a_few_bytes(tokenizer):
    tracemalloc.start()
    try:
        sequences = Sequences(tokenizer, 512).add(Text("graft the scion " * 100) for _ in range(100))
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert sequences.records == 100
    assert held < 12 * 512 * len(sequences.rows)


def test_a_long_chat_is_rendered_only_as_far_as_the_limit(tokenizer, work):
    (whole,), notes = make_sequences([long_chat(100)], tokenizer, 100_000)
    assert learnt_text(whole, tokenizer) == "".join(f" No {n}<|end|>" for n in range(100))
    assert notes == []

    work["turns"].clear()
    (cut,), _ = make_sequences([long_chat(3000)], tokenizer, 64)
    assert cut == {name: tokens[:64] for name, tokens in whole.items()}
    assert max(work["turns"]) < 100


def test_replies_are_located_under_a_template_that_counts_its_turns(tokenizer):
    tokenizer.chat_template = (
        "{% for turn in messages %}[{{ loop.index }}]{{ turn.content + eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}[{{ messages | length + 1 }}]{% endif %}"
    )
    (chat,), notes = make_sequences([long_chat(6)], tokenizer, 999)
    assert learnt_text(chat, tokenizer) == "".join(f"No {n}<|end|>" for n in range(6))
    assert notes == []
