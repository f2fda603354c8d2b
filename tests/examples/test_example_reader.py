import bz2
import codecs
import gzip
import json
import lzma
from pathlib import Path

import pyarrow
import pytest
from toolkit.data import Chat, DataError, Pair, Text, read_records

SAMPLES = Path(__file__).parents[2] / "examples" / "data"
PAIRS = [Pair("Café, or tea?", 'Say "tea".'), Pair("Two lines?", "One\nTwo")]
CSV = 'prompt,completion\n"Café, or tea?","Say ""tea""."\nTwo lines?,"One\nTwo"\n'
OBJECTS = [{"prompt": pair.prompt, "completion": pair.completion} for pair in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda raw: pyarrow.compress(raw, "zstd", asbytes=True),
}


def read_all(source, **options):
    notes = []
    return list(read_records(str(source), notes, **options)), notes


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_all(tmp_path / name, **options)

    return write_and_read


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        ("notes.txt", Text, 1),
        ("questions.csv", Pair, 5),
        ("instructions.jsonl", Pair, 3),
        ("chats.jsonl", Chat, 3),
        ("tools.jsonl", Chat, 2),
    ],
)
def test_samples_are_read_whole(name, kind, count):
    records, notes = read_all(SAMPLES / name)
    assert [type(record) for record in records] == [kind] * count
    assert notes == []


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("name", ["questions.csv", "chats.jsonl", "notes.txt"])
def test_encodings_and_line_ends(read, name, encoding, line_end):
    encoding = "mac_roman" if (encoding, line_end) == ("cp1252", "\r") else encoding
    content = (SAMPLES / name).read_text(encoding="utf-8").replace("\n", line_end)
    records, notes = read(name, content.encode(encoding))
    assert records == read_all(SAMPLES / name)[0]
    assert [note[:7] for note in notes] == ([] if encoding.startswith("utf-8") else ["read as"])


@pytest.mark.parametrize(
    ("encoding", "prompt", "completion"),
    [
        ("cp1251", "Сколько стоит этот саженец?", "Он стоит двести рублей."),
        ("gbk", "什么时候嫁接苹果树？", "春天发芽的时候最合适。"),
        ("shift_jis", "りんごの接ぎ木はいつしますか。", "芽がふくらむ春に行います。"),
    ],
)
def test_national_encodings_are_read_and_named(read, encoding, prompt, completion):
    records, (note,) = read("a.csv", f"prompt,completion\n{prompt},{completion}\n".encode(encoding))
    assert records == [Pair(prompt, completion)]
    assert note.startswith("read as ") and prompt[:7] in note and "--encoding" in note


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["你好", "привет", "∀x∈ℝ: x²≥0", "# coding: cp1252\né"])
def test_a_byte_order_mark_decides(read, text, encoding):
    assert read("a.txt", ("\ufeff" + text).encode(encoding))[0] == [Text(text)]


def test_the_first_letter_outside_ascii_may_come_late(read):
    text = "plain words\n" * 50_000 + "a naïve word"
    assert read("a.txt", text) == ([Text(text)], [])
    records, (note,) = read("a.txt", text.encode("cp1252"))
    assert records == [Text(text)] and "naïve" in note


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_compressed_files(read, ending):
    compress = COMPRESSORS[ending]
    assert read(f"a.jsonl.{ending}", compress(JSONL.encode())) == (PAIRS, [])
    assert read(f"A.CSV.{ending.upper()}", compress(CSV.encode())) == (PAIRS, [])
    assert read(f"joined.jsonl.{ending}", compress(JSONL.encode()) * 2) == (PAIRS * 2, [])
    dated = b'{"question": "2020-01-02", "answer": 1.50}'
    assert read(f"a.json.{ending}", compress(dated))[0] == [Pair("2020-01-02", "1.50")]
    with pytest.raises(DataError, match="line 3: invalid JSON"):
        read(f"a.jsonl.{ending}", compress(JSONL.encode() + b"{"))


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_damaged_compressed_files(read, ending):
    whole = COMPRESSORS[ending](JSONL.encode() * 50)
    for damaged in (whole[:-3], whole[: len(whole) // 2], whole[:10] + b"\xff" * 60):
        with pytest.raises(DataError, match="damaged or cut short"):
            read(f"a.jsonl.{ending}", damaged)


def test_a_file_that_a_browser_has_unpacked_and_not_renamed(read):
    assert read("a.jsonl.gz", JSONL) == (PAIRS, [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "a", "unused": %s}'),
        ("a.json", "[\n%s]"),
        ("a.jsonl", '\n{"messages": "%s"}'),
        ("a.csv", "messages\n%s"),
    ],
)
def test_deeply_nested_json(read, name, content):
    with pytest.raises(DataError, match=r"line 2: .*JSON.*recursion"):
        read(name, content % ("[" * 200_000 + "]" * 200_000))


def test_json_that_is_just_shallow_enough_to_parse(read):
    for depth in range(800, 1000):
        with pytest.raises(DataError, match=r"line 1: (.*should be text|.*recursion)"):
            read("a.jsonl", '{"text": ' + "[" * depth + "]" * depth + "}")


def test_records_come_one_by_one(tmp_path):
    (tmp_path / "a.jsonl").write_text(JSONL + "broken", encoding="utf-8")
    assert next(read_records(str(tmp_path / "a.jsonl"), [])) == PAIRS[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'prompt;completion\nCafé, or tea?;"Say ""tea""."\nTwo lines?;"One\nTwo"'),
        ("a.tsv", 'prompt\tcompletion\nCafé, or tea?\tSay "tea".\nTwo lines?\t"One\nTwo"\n'),
        ("A.CSV", CSV.replace("prompt,completion", ' Question , "ANSWER"')),
        ("a.csv", "sep=,\n" + CSV),
        ("a.csv", "\n\n" + CSV.replace("\nTwo lines", "\n\n,\n  \nTwo lines")),
        ("a.csv", CSV.replace("completion\n", "completion,,\n").replace('"\n', '",,\n')),
        ("a.json", json.dumps(OBJECTS, indent=2)),
        ("a.jsonl", json.dumps(OBJECTS)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in OBJECTS)),
        ("a.jsonl", JSONL.replace("}\n", "},\n\n")),
        ("a.jsonl", b"".join(codecs.BOM_UTF8 + line for line in JSONL.encode().splitlines(keepends=True))),
    ],
)
def test_layouts_give_the_same_records(read, name, content):
    assert read(name, content) == (PAIRS, [])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Text": "a\u2028b"}, Text("a\u2028b")),
        ("a bare string", Text("a bare string")),
        ({"instruction": "Add.", "input": "1, 2", "output": 3}, Pair("Add.\n\n1, 2", "3")),
        ({"instruction": "Greet.", "input": float("nan"), "output": "Hi"}, Pair("Greet.", "Hi")),
        ({"input": "Greet.", "output": "Hi"}, Pair("Greet.", "Hi")),
        ({"messages": TURNS}, Chat(TURNS)),
        ({"messages": json.dumps(TURNS)}, Chat(TURNS)),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
            Chat(TURNS),
        ),
        (
            {"messages": [{"role": "User", "content": [{"type": "text", "text": "Hi"}]}, TURNS[1]]},
            Chat(TURNS),
        ),
    ],
)
def test_record_shapes(read, row, expected):
    assert read("a.jsonl", json.dumps(row, ensure_ascii=False)) == ([expected], [])


CALL = {"type": "function", "id": "", "function": {"name": "add", "arguments": {"a": 1, "b": 0.5, "c": None}}}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"content": "No", "thinking": "Hm"}, {"content": "No", "reasoning_content": "Hm"}),
        (
            {
                "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "text", "text": "N"},
                    {"text": "o"},
                ]
            },
            {"content": "No", "reasoning_content": "Hm"},
        ),
        ({"tool_calls": [CALL]}, {"content": "", "tool_calls": [CALL]}),
        (
            {"content": None, "function_call": {"name": "add", "arguments": '{"a": 1, "b": 0.5, "c": null}'}},
            {"content": "", "tool_calls": [CALL]},
        ),
        ({"content": "No", "mood": "calm", "tool_calls": None}, {"content": "No", "mood": "calm"}),
    ],
)
def test_a_message_is_kept_whole(read, reply, expected):
    row = {"messages": [TURNS[0], {"role": "assistant"} | reply], "tools": [{"name": "add"}]}
    chat = Chat([TURNS[0], {"role": "assistant"} | expected], [{"name": "add"}])
    assert read("a.jsonl", json.dumps(row)) == ([chat], [])


@pytest.mark.parametrize("cell", [list, json.dumps])
def test_the_turns_under_prompt_get_no_weight(read, cell):
    row = {"prompt": cell([*TURNS, TURNS[0]]), "completion": cell(TURNS[1:])}
    (chat,), notes = read("a.jsonl", json.dumps(row))
    assert [turn.get("weight") for turn in chat.messages] == [0, 0, 0, None]
    assert ([turn["content"] for turn in chat.messages], notes) == (["Hi", "Hello"] * 2, [])


def test_tools_are_unused_outside_a_chat(read):
    assert read("a.jsonl", '{"text": "a", "tools": []}') == ([Text("a")], ["fields not used: 'tools'"])


def test_commas_are_text_in_a_table_of_one_column(read):
    records, _ = read("a.csv", 'text\nOne, two; three\n"Four, five"\n')
    assert records == [Text("One, two; three"), Text("Four, five")]


def test_very_long_field(read):
    long = "word, " * 100_000
    assert read("a.csv", f'id,text\n1,"{long}"\n')[0] == [Text(long)]


def test_options_settle_what_cannot_be_guessed(read):
    table = "Тема\tMy Ask\treply\nсад\tЧто это?\tПривой\n".encode("cp1251")
    options = {"columns": ["тема", "my_ask", "Reply"], "data_format": "csv", "encoding": "cp1251"}
    assert read("a.txt", table, **options) == ([Pair("сад\n\nЧто это?", "Привой")], [])


def test_everything_left_out_is_noted(read):
    records, notes = read("a.csv", 'My export\n\nid,text\n1,"a\nb"\n2,\nid,text\n3,c\n')
    assert [(record.line, record.text) for record in records] == [(4, "a\nb"), (8, "c")]
    assert notes == [
        "skipped 1 title row (line 1) above the header",
        "skipped 1 repeated header (line 7)",
        "fields not used: 'id'",
        "skipped 1 record (line 6) with an empty text, prompt or reply",
    ]


def test_chats_with_a_missing_turn_are_counted(read):
    chats = [TURNS, TURNS[:1], [{"role": "user", "content": None}, TURNS[1]]]
    records, notes = read("a.jsonl", "\n".join(json.dumps({"messages": chat}) for chat in chats))
    assert records == [Chat(TURNS)]
    assert notes == ["skipped 2 records (lines 2, 3) with an empty text, prompt or reply"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "the file is empty"),
        ("a.xlsx", b"PK\x03\x04rest", "not text, but application/zip"),
        ("a.dat", "words", "does not tell its format.*--data-format"),
        ("a.jsonl.txt", JSONL, "--data-format"),
        ("a.txt", "prompt\tcompletion\na\tb\n", "--data-format"),
        ("a.txt", "ok\n“cut” ”".encode()[:-2], "cannot decode it: 'utf-8'.*byte 0xe2.*--encoding"),
        ("a.txt", b"%PDF-1.4", "not text, but application/pdf"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "cannot decode it: .*truncated"),
        ("a.txt", "a first line\nand a\0 second", "line 2: found a NUL"),
        ("a.csv", "prompt,completion\n", "no records"),
        ("a.csv", "prompt,completion\na,\n", r"only 1 record \(line 2\) with an empty"),
        ("a.csv", "ask;reply\na;b\n", "line 1: .*found 'ask', 'reply'.*--columns"),
        ("a.csv", "kind,body\ntext,Hello\ncode,pass\n", "line 1: .*may be data"),
        ("a.csv", "text,Text\na,b\n", "line 1: two fields are named"),
        ("a.csv", "text,prompt,answer\na,b,c\n", "line 1: .*--columns prompt answer or --columns text"),
        ("a.csv", CSV + "Yes, or no?,Yes\n", "line 5: .*'Yes' has 3 field.* a header of 2.*double quotes"),
        ("a.csv", CSV + "alone\n", "line 5: .*1 field"),
        ("a.csv", CSV + 'a,"open\nb,c\n', "line 5: a quoted field .*end of data"),
        ("a.csv", CSV + 'a,"Hi" she said\n', "line 5: a quoted field .*expected after"),
        ("a.jsonl", JSONL + '{"text": "a"\n{"text": "b"}', "line 3: invalid JSON.* line 4"),
        ("a.jsonl", JSONL + "{'text': 'a'}", "line 3: .*double quotes"),
        ("a.jsonl", "```json\n" + JSONL + "```", "line 1: invalid JSON.*```json"),
        ("a.jsonl", JSONL + '{"prompt": "a"}', "line 3: .*found 'prompt'"),
        ("a.jsonl", JSONL + '{"text": "a", "text": "b"}', "line 3: .*the key 'text' appears twice"),
        ("a.jsonl", JSONL + '{"text": ["a"]}', "line 3: 'text' should be text"),
        ("a.jsonl", JSONL + '{"text": "\\ud83d"}', "line 3: .*half of a character"),
        ("a.jsonl", JSONL + "42", "line 3: expected an object"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', r"line 3: the array has no closing"),
        ("a.json", '[{"text": "a"}]\n{"text": "b"}', "line 1: .*more follows"),
        (
            "a.jsonl",
            '{"messages": [{"role": "usr", "content": "a"}]}',
            "line 1: message 1 of 'messages' has the role 'usr'",
        ),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1: message 1 of 'messages' has no 'content'"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "line 1: .*tool call.*name"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "type 'image'"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "weight 0.5"),
        (
            "a.jsonl",
            '{"prompt": [{"role": "user", "content": "a"}], "completion": "b"}',
            "'completion' should",
        ),
    ],
)
def test_errors_name_the_line_and_the_cause(read, name, content, message):
    with pytest.raises(DataError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("absent.csv", {}, "no such file"),
        ("questions.csv", {"columns": ["body"]}, "asks for 'body', but found 'question', 'answer'"),
        ("notes.txt", {"columns": ["body"]}, "plain text has no columns"),
        ("notes.txt", {"split": "train"}, "a file has no splits"),
        ("notes.txt", {"encoding": "utf-9"}, "unknown encoding: utf-9"),
    ],
)
def test_wrong_options(name, options, message):
    with pytest.raises(DataError, match=message):
        read_all(SAMPLES / name, **options)
