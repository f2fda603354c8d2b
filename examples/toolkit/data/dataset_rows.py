"""Reads a Parquet file, a data set's folder or a data set on the Hub, through `datasets`."""

import glob
from collections.abc import Sequence
from pathlib import Path

import datasets

from .fields import choose_fields
from .records import DataError, RowNumber, Rows


def read_dataset_rows(
    source: str, split: str | None, subset: str | None, columns: Sequence[str] | None, notes: list[str]
) -> Rows:
    dataset = _load(source, subset)
    if isinstance(dataset, datasets.DatasetDict):
        split, splits = split or "train", ", ".join(dataset)
        if split not in dataset:
            raise DataError(f"there is no split {split!r}. Pass --split with one of: {splits}.")
        if len(dataset) > 1:
            notes.append(f"read the split {split!r} of: {splits}")
        dataset = dataset[split]
    elif split:
        raise DataError("this data set was saved without splits. Drop --split.")

    # The other columns stay unread, since they may hold images or sound. A saved format would give tensors.
    blank = dict.fromkeys(dataset.column_names)
    fields = {*choose_fields(dataset.column_names, columns, None), *blank.keys() & {"tools"}}
    for number, row in enumerate(dataset.with_format(None).select_columns(list(fields)), 1):
        yield RowNumber(number), blank | row


def _load(source: str, subset: str | None) -> datasets.Dataset | datasets.DatasetDict:
    path = Path(source)
    saved = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
    if saved and subset:
        raise DataError("a saved data set has no subsets. Drop --subset.")
    try:
        if saved:
            return datasets.load_from_disk(str(path.resolve()))
        if path.is_file():
            return datasets.Dataset.from_parquet(glob.escape(str(path.resolve())), batch_size=1000)
        # A folder goes by its whole path, since "json" alone would name one of the library's readers.
        return datasets.load_dataset(str(path.resolve()) if path.is_dir() else source, subset)
    except Exception as error:  # Arrow, the Hub's client and `datasets` have no base class in common.
        problem = "cannot read it as a data set with rows" if path.exists() else "cannot load it from the Hub"
        hint = "\nName the config with --subset." if "Config name is missing" in str(error) else ""
        raise DataError(f"{problem}: {error.__cause__ or error}{hint}") from error
