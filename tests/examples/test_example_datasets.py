import datetime
import os
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from pyarrow import parquet
from toolkit.data import Chat, DataError, Pair, Text, read_records

TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
CARD = """---
configs:
- {config_name: apples, data_files: [{split: train, path: apples.parquet}]}
- {config_name: pears, data_files: [{split: train, path: pears.parquet}]}
---
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_its_own_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def read(source, **options):
    notes = []
    return list(read_records(source, notes, **options)), notes


def write_parquet(name, **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(columns), name)
    return name


def texts(*rows):
    return datasets.Dataset.from_dict({"text": list(rows)})


@pytest.fixture
def hub(monkeypatch):
    """Serves the name orchard/NAME from the folder hub/NAME, which has a repository's layout."""
    write_parquet("hub/fruit/data/train-00000-of-00002.parquet", text=["one"])
    write_parquet("hub/fruit/data/train-00001-of-00002.parquet", text=["two"])
    write_parquet("hub/fruit/data/test-00000-of-00001.parquet", text=["three"])
    write_parquet("hub/kinds/apples.parquet", text=["apple"])
    write_parquet("hub/kinds/pears.parquet", text=["pear"])
    Path("hub/kinds/README.md").write_text(CARD)
    asked, load = [], datasets.load_dataset

    def load_from_folder(name, *arguments):
        asked.append(name)
        return load(str(Path(name.replace("orchard/", "hub/")).resolve()), *arguments)

    monkeypatch.setattr(datasets, "load_dataset", load_from_folder)
    return asked


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"Text": ["Café"]}, [Text("Café")]),
        ({"text": pa.array(["a", "a"]).dictionary_encode()}, [Text("a")] * 2),
        ({"question": ["1 + 2?"], "answer": [3]}, [Pair("1 + 2?", "3")]),
        ({"prompt": ["Half?"], "input": [float("nan")], "output": [0.5]}, [Pair("Half?", "0.5")]),
        ({"prompt": ["a"], "input": pa.nulls(1), "output": ["b"]}, [Pair("a", "b")]),
        ({"messages": [TURNS]}, [Chat(TURNS)]),
        ({"messages": [[TURNS[0], {"from": "gpt", "value": "Hello"}]]}, [Chat(TURNS)]),
    ],
)
def test_parquet_columns(columns, expected):
    assert read(write_parquet("a.parquet", **columns)) == (expected, [])


def test_parquets_nulls_do_not_reach_a_tool_call():
    def chat(**arguments):
        call = {"type": "function", "id": "", "function": {"name": "f", "arguments": arguments}}
        return [TURNS[0], {"role": "assistant", "content": "", "tool_calls": [call]}]

    chats, tools = [chat(a=1), chat(b="x")], [[{"name": "f"}], [{"name": "f", "strict": True}]]
    assert read(write_parquet("a.parquet", messages=chats, tools=tools)) == (
        list(map(Chat, chats, tools)),
        [],
    )


def test_what_is_left_out_of_a_parquet_file_is_noted_by_row():
    name = write_parquet("a.parquet", text=["a", None, "c"], blob=[b"\xff"] * 3, meta=[{"x": [1]}] * 3)
    notes = [
        "fields not used: 'blob', 'meta'",
        "skipped 1 record (row 2) with an empty text, prompt or reply",
    ]
    assert read(name) == ([Text("a"), Text("c")], notes)


def test_parquet_under_any_name_and_after_a_change():
    for name in ("part [1]*.parquet", "A.PARQUET", "a.pq"):
        assert read(write_parquet(name, text=[name]))[0] == [Text(name)]
    for text in ("old", "new"):
        assert read(write_parquet("a.bin", body=[text]), data_format="parquet", columns=["body"])[0] == [
            Text(text)
        ]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"text": [None, b"\xff"]}, {}, r"row 2: 'text' should be text, but is b'"),
        ({"text": [["a"]]}, {}, r"row 1: 'text' should be text, but is \["),
        ({"text": [{"en": "a"}]}, {}, "row 1: 'text' should be text, but is {"),
        ({"text": [datetime.date(2020, 1, 2)]}, {}, "row 1: 'text' should be text, but is datetime"),
        ({"text": pa.nulls(2)}, {}, r"only 2 records \(rows 1, 2\) with an empty"),
        ({"text": pa.array([], pa.string())}, {}, "with rows|no records"),
        ({"body": ["a"]}, {}, "^expected fields.*found 'body'.*--columns"),
        ({"text": ["a"]}, {"split": "train"}, "a file has no splits"),
        ({"text": ["a"]}, {"encoding": "cp1252"}, "--encoding is for text"),
    ],
)
def test_parquet_errors(columns, options, message):
    with pytest.raises(DataError, match=message):
        read(write_parquet("a.parquet", **columns), **options)


def test_a_parquet_file_that_is_cut_short():
    file = Path(write_parquet("a.parquet", text=["a"]))
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"cannot read it .*: .*corrupted"):
        read("a.parquet")


def test_a_saved_data_set():
    pictured = texts("a").add_column("picture", [{"bytes": b"not a picture", "path": None}])
    pictured.cast_column("picture", datasets.Image()).with_format("numpy").save_to_disk("saved")
    assert read("saved") == ([Text("a")], ["fields not used: 'picture'"])
    for option, message in [
        ("split", "without splits"),
        ("subset", "no subsets"),
        ("data_format", "own format"),
    ]:
        with pytest.raises(DataError, match=message):
            read("saved", **{option: "csv"})
    next(Path("saved").glob("*.arrow")).unlink()
    with pytest.raises(DataError, match=r"cannot read it as a data set.*: .*\.arrow"):
        read("saved")


def test_saved_splits():
    datasets.DatasetDict(train=texts("a"), test=texts("b")).save_to_disk("both")
    assert read("both") == ([Text("a")], ["read the split 'train' of: train, test"])
    assert read("both", split="test")[0] == read("both/test")[0] == [Text("b")]
    with pytest.raises(DataError, match=r"no split 'tset'\. Pass --split with one of: train, test"):
        read("both", split="tset")
    datasets.DatasetDict(test=texts("b")).save_to_disk("held_out")
    with pytest.raises(DataError, match=r"no split 'train'\. Pass --split with one of: test"):
        read("held_out")


def test_a_folder_without_data():
    texts().save_to_disk("saved")
    with pytest.raises(DataError, match=r"with rows|no records"):
        read("saved")
    Path("json").mkdir()
    with pytest.raises(DataError, match=r"cannot read it as a data set.*: .*data files"):
        read("json")


@pytest.mark.parametrize("owner", ["orchard", "hub"], ids=["by name", "as a folder"])
def test_a_hub_repository(hub, owner):
    assert read(f"{owner}/fruit")[0] == [Text("one"), Text("two")]
    assert read(f"{owner}/fruit", split="test")[0] == [Text("three")]
    assert read(f"{owner}/kinds", subset="pears")[0] == [Text("pear")]
    with pytest.raises(DataError, match=r"(?s)apples.*pears.*--subset"):
        read(f"{owner}/kinds")
    with pytest.raises(DataError, match=r"'plums' not found.*apples"):
        read(f"{owner}/kinds", subset="plums")


@pytest.mark.parametrize(
    "path",
    [
        "chats",
        "json",
        "dta/a.jsonl",
        "dta/a.parquet",
        "dta/a.jsonl.gz",
        "hub/a.jsnl",
        "./a/b",
        "a/b/c",
        "/absent",
        "",
    ],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, path):
    with pytest.raises(DataError, match="no such file"):
        read(path)
    assert hub == []


def test_a_name_that_the_hub_does_not_give(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(DataError, match=r"cannot load it from the Hub: .*Offline"):
        read("orchard/absent-v1.0")


@pytest.mark.skipif(
    os.environ.get("KERNELGRAFT_TEST_DOWNLOADS") != "1",
    reason="downloads a 3 MB data set; set KERNELGRAFT_TEST_DOWNLOADS=1 to run it",
)
def test_a_data_set_from_the_real_hub():
    records, _ = read("openai/gsm8k", subset="main", split="test")
    assert len(records) == 1319
    assert all(isinstance(record, Pair) and "####" in record.completion for record in records)
