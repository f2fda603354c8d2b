"""Decides which fields of a row hold the training text."""

import re
from collections.abc import Sequence

from .records import DataError

TEXT_NAMES = ("text", "content", "document")
CHAT_NAMES = ("messages", "conversations", "conversation")
PROMPT_NAMES = ("prompt", "instruction", "question", "query")
CONTEXT_NAMES = ("input", "context")
COMPLETION_NAMES = ("completion", "output", "answer", "response")


def normalise(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def possible_choices(names: Sequence[str], columns: Sequence[str] | None) -> list[list[str]]:
    """Every way to train on these fields: one name (text or chat), or prompt parts and then a completion."""

    def among(wanted: Sequence[str]) -> list[str]:
        return [name for name in names if normalise(name) in wanted]

    if columns:
        matches = [among([normalise(column)]) for column in columns]
        return [[match[0] for match in matches]] if all(matches) else []

    contexts = among(CONTEXT_NAMES)
    prompts = [[prompt, *contexts] for prompt in among(PROMPT_NAMES)] or [[name] for name in contexts]
    pairs = [[*prompt, completion] for prompt in prompts for completion in among(COMPLETION_NAMES)]
    return pairs + [[name] for name in among(CHAT_NAMES + TEXT_NAMES)]


def choose_fields(names: Sequence[str], columns: Sequence[str] | None, line: int | None) -> list[str]:
    choices = possible_choices(names, columns)
    if not choices:
        raise no_usable_fields(names, columns, line)
    if twins := [name for name in choices[0] if list(map(normalise, names)).count(normalise(name)) > 1]:
        raise DataError(f"two fields are named {twins[0]!r}. Rename or remove one.", line)
    if len(choices) > 1:
        options = " or ".join("--columns " + " ".join(map(str.strip, choice)) for choice in choices)
        raise DataError(f"more than one field could be the training text. Choose with {options}.", line)
    return choices[0]


def no_usable_fields(names: Sequence[str], columns: Sequence[str] | None, line: int | None) -> DataError:
    found = ", ".join(repr(name[:40]) for name in names[:12]) or "no fields"
    if columns:
        return DataError(f"--columns asks for {', '.join(map(repr, columns))}, but found {found}.", line)
    expected = "expected fields named 'text', 'prompt' and 'completion', or 'messages'"
    return DataError(f"{expected}, but found {found}. Rename yours, or pass them with --columns.", line)
