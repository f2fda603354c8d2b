"""Whether a Triton that we can use is installed, and if not, how to get one.

We cannot ask pip for it. AMD's, Intel's and Huawei's have other names and the same folder, so pip would write
PyPI's over them. A GPU build of PyTorch brings the right one.
"""

import importlib.metadata
import re
import sys
from pathlib import Path

OLDEST_TRITON = "3.6"
ASCEND_INDEX = "https://triton-ascend.osinfra.cn/pypi/simple"
# The exit status by which `check` and `bench` say that this machine cannot run them.
CANNOT_RUN = 3


def release(version: str) -> tuple[int, ...]:
    """The major and the minor number."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))


def _pytorchs_triton() -> str | None:
    """The requirement by which the installed PyTorch asks for one, such as triton-rocm==3.6.0."""
    wanted = (
        line for found in importlib.metadata.distributions(name="torch") for line in found.requires or ()
    )
    return next((line.partition(";")[0].strip() for line in wanted if re.match(r"[\w-]*triton", line)), None)


def _way_out() -> str:
    if sys.platform != "linux":
        return "Triton is made for Linux alone. On Windows, use WSL."
    # pip may count a package as installed after another has overwritten or removed its files.
    install = "pip install --force-reinstall"
    if _is_installed("torch_npu") or _is_installed("triton-ascend"):
        wanted = f"'triton-ascend>={OLDEST_TRITON}' --extra-index-url {ASCEND_INDEX}"
        return f"For an Ascend NPU, get Huawei's, of which PyPI has only older ones: {install} {wanted}"
    if own := _pytorchs_triton():
        return (
            f"Get the one that your PyTorch is built for, from the index that it came from: {install} '{own}'"
        )
    return f"Your PyTorch brings none, as is usual for a CPU build. Run: {install} 'triton>={OLDEST_TRITON}'"


def _is_our_command() -> bool:
    # Under `python -m`, only `orig_argv` has the program's name yet.
    return any(Path(word).name == __package__ for word in sys.orig_argv[-len(sys.argv) :][:1])


def _refusal(message: str) -> BaseException:
    """An `ImportError`, or for our command an exit, since that imports us before `main` can catch one."""
    if not _is_our_command():
        return ImportError(message, name="triton")
    print(f"error: {message}", file=sys.stderr)
    return SystemExit(CANNOT_RUN)


def require_triton() -> None:
    """Raises `ImportError`, or ends the `kernelgraft` command, with the command that mends it."""
    # First, since a vendor's Triton may need the libraries that PyTorch loads.
    import torch  # noqa: F401

    needed = f"kernelgraft needs Triton {OLDEST_TRITON} or later"
    try:
        import triton
    except ImportError as error:
        raise _refusal(f"{needed}, but cannot import it ({error}). {_way_out()}") from error
    version = getattr(triton, "__version__", None)
    if version is None or release(version) < release(OLDEST_TRITON):
        found = f"{version} is installed" if version else f"{triton!r} is not Triton, or only its remains"
        raise _refusal(f"{needed}, but {found}. {_way_out()}")
