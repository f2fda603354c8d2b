"""Turns a file's bytes into text with Unix line ends."""

import math
import re

from .records import DataError

# As charset_normalizer and the manual name them, in the order of preference.
ENCODINGS = {
    "utf_8": "UTF-8",
    "utf_16": "UTF-16",
    "utf_32": "UTF-32",
    "cp1252": "Windows-1252",
    "utf_16_le": "UTF-16-LE",
    "utf_16_be": "UTF-16-BE",
}
ENCODING_FIX = "Save the file as UTF-8, or name its encoding with --encoding."


def decode(raw: bytes, encoding: str | None, notes: list[str]) -> str:
    taken = encoding or _recognise(raw)
    try:
        text = _with_unix_line_ends(raw.decode(taken))
    except LookupError as error:
        raise DataError(f"--encoding {encoding} is unknown. Try a name such as cp1251 or gbk.") from error
    except UnicodeDecodeError as error:
        line = _with_unix_line_ends(raw[: error.start].decode(taken, "replace")).count("\n") + 1
        raise DataError(
            f"byte 0x{raw[error.start]:02x} is not valid {taken}. {ENCODING_FIX}", line
        ) from error
    if "\0" in text:
        cause = (
            "found a NUL character. Remove it, or pass --encoding. If this is UTF-16, it may be cut short."
        )
        raise DataError(cause, line_at(text, text.index("\0")))

    # Joining files leaves byte-order marks at the start of lines; DOS tools end a file with Ctrl-Z.
    # One step at a time, and without re.sub, so that there are never more than two copies of the text.
    text = text.lstrip("\ufeff")
    while "\n\ufeff" in text:
        text = text.replace("\n\ufeff", "\n")
    text = text.removesuffix("\x1a")
    if not encoding and taken != "UTF-8":
        notes.append(f"read as {taken}{_word_to_check(text)}")
    return text


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _recognise(raw: bytes) -> str:
    """UTF-8 if nothing fits, so that decoding names the first byte that is wrong."""
    from charset_normalizer import from_bytes  # Only --data needs it.

    # Nearly any bytes decode as these, a damaged UTF-8 file included, so they need some evidence.
    excluded = [] if b"\0" in raw else ["utf_16_le", "utf_16_be"]
    if not raw.decode("utf-8", "ignore").isascii():
        excluded.append("cp1252")
    # The library's own threshold refuses Finnish, and its own ranking swaps the byte order of short files.
    matches = from_bytes(
        raw,
        cp_isolation=list(ENCODINGS),
        cp_exclusion=excluded,
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    best = min(matches, key=lambda match: _strangeness(str(match), match.encoding), default=None)
    return ENCODINGS[best.encoding] if best else "UTF-8"


def _strangeness(text: str, encoding: str) -> tuple[int, int]:
    outside_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return outside_ascii + text.count("\0"), list(ENCODINGS).index(encoding)


def _with_unix_line_ends(text: str) -> str:
    # Python's csv writer doubles the carriage return on Windows when the file is opened as text.
    for line_end in ("\r\r\n", "\r\n", "\r"):
        text = text.replace(line_end, "\n")
    return text


def _word_to_check(text: str) -> str:
    if not (letter := re.search(r"[^\0-\x7f]", text)):
        return ""
    nearby = text[max(letter.start() - 20, 0) : letter.end() + 20]
    word = next(word for word in re.split("[ \n]", nearby) if not word.isascii())
    return f"; if {word!r} on line {line_at(text, letter.start())} looks wrong, pass --encoding"
