"""Reads training records from files and data sets."""

from .reader import FORMATS, read_records
from .records import Chat, DataError, Pair, Record, Text

__all__ = ["FORMATS", "Chat", "DataError", "Pair", "Record", "Text", "read_records"]
