"""Python runs this as it starts, in each process under `kernelgraft run`.

It imports nothing until the script itself imports Transformers' models, so the script can still choose its
GPUs and its order of imports. Any Python may get here, so this needs no kernelgraft and no recent syntax.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The function of `child.py` that follows the import of each module.
_AFTER = {"transformers.modeling_utils": "patch_new_models", "transformers.trainer": "patch_trainer"}


def _call(name: str) -> None:
    from importlib import import_module, util

    if util.find_spec("kernelgraft") is not None:
        getattr(import_module("kernelgraft.commands.run.child"), name)()
    elif name == "patch_new_models":
        sys.stderr.write(
            "kernelgraft is not installed for " + sys.executable + ", so its models are left alone\n"
        )


class _Loader:
    """Stands in for a module's loader until the module is loaded."""

    def __init__(self, spec: "Any") -> None:
        self.spec, self.loader = spec, spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.loader, name)

    def exec_module(self, module: "Any") -> None:
        self.spec.loader = module.__loader__ = self.loader
        self.loader.exec_module(module)
        _call(_AFTER[self.spec.name])


class _Finder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _AFTER:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    places = [os.path.abspath(entry) for entry in sys.path]
    # Only later entries, or two such files would run each other for ever.
    later = [entry for entry in places[places.index(here) :] if entry != here]
    # The finder of `sys.path`, which is there without an import.
    finder = next(finder for finder in sys.meta_path if getattr(finder, "__name__", "") == "PathFinder")
    spec = finder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if "KERNELGRAFT_RUN" in os.environ:
        sys.meta_path.insert(0, _Finder())
    _run_the_one_that_this_hides()
