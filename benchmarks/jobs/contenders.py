"""Who can run a job, and where each one's code comes from."""

import importlib.util
import sys
from ast import literal_eval
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..case import OURS
from ..rehearsal import settle_cache_keys

NEWEST, UNSLOTH, TORCHAO = "newest", "Unsloth", "torchao"
EVERYONE = (OURS, "eager", NEWEST, "compile", "Liger", UNSLOTH, TORCHAO)
# In a job that has fp8 among its switches.
IN_BF16 = "fp8=False"
# These run only from a folder that the command line gives. It must hold this package.
FROM_A_FOLDER = {NEWEST: "transformers", UNSLOTH: "unsloth"}
IMPORTS = {
    OURS: "kernelgraft.patching.arguments",
    "compile": "torch._inductor.compile_fx",
    "Liger": "liger_kernel.transformers.monkey_patch",
    UNSLOTH: "unsloth",
    TORCHAO: "torchao.float8",
}


def everyone_but(*names: str) -> tuple[str, ...]:
    """torchao is for the jobs in fp8, which name it."""
    return tuple(name for name in EVERYONE if name not in (*names, TORCHAO))


@dataclass(frozen=True)
class Contender:
    name: str
    # What it does to the model: the newest Transformers is "eager".
    method: str
    folder: Path | None = None
    switches: dict[str, Any] = field(default_factory=dict)

    @property
    def imports_afresh(self) -> bool:
        """Unsloth must be imported before Transformers, and another Transformers in place of ours."""
        return self.name in (UNSLOTH, NEWEST)

    def load(self) -> None:
        """The imports, in the contender's own process."""
        # Unpatched means Transformers' own code, and not the FLA that the benchmark installs.
        sys.modules["fla"] = None  # type: ignore[assignment]
        if self.folder:
            sys.path.insert(0, str(self.folder))
            package = importlib.import_module(FROM_A_FOLDER[self.name])
            if not Path(str(package.__file__)).is_relative_to(self.folder):
                raise ImportError(
                    f"{package.__name__} came from {package.__file__}, and not from {self.folder}"
                )
        if self.method in IMPORTS:
            importlib.import_module(IMPORTS[self.method])
        # They would be imported later, while the others wait for the GPU.
        for library in ("transformers.trainer", "peft", "bitsandbytes"):
            if importlib.util.find_spec(library):
                importlib.import_module(library)
        if self.method == OURS:
            settle_cache_keys()


PLAIN = Contender("eager", "eager")


def _switches(text: str) -> dict[str, Any]:
    try:
        return {name: literal_eval(value) for name, value in (part.split("=") for part in text.split(":"))}
    except (ValueError, SyntaxError):
        raise SystemExit(f"error: {text!r} should look like unpad=False:activation_budget=8") from None


def contender_named(name: str, folders: Mapping[str, Path]) -> Contender:
    """A name such as `unpad=False:activation_budget=8` is kernelgraft with those switches."""
    if "=" in name:
        return Contender(name, OURS, switches=_switches(name))
    if name not in EVERYONE:
        raise SystemExit(f"error: no contender is called {name!r}. The names are {', '.join(EVERYONE)}")
    if name not in FROM_A_FOLDER:
        return Contender(name, name)
    if name not in folders or not (folders[name] / FROM_A_FOLDER[name]).is_dir():
        raise SystemExit(f"error: {name} needs --{name.lower()}, a folder that holds {FROM_A_FOLDER[name]}/")
    return Contender(name, "eager" if name == NEWEST else name, folders[name].resolve())
