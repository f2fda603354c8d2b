"""TRL, whose trainers set a forward on the model that computes the loss without calling the head."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..fallbacks import Code, Unsupported
from ..rebind import names_in, rebind

CHUNKED_HEAD = "TRL computes the loss with a chunked head of its own, which holds no logits either"
_FUNCTION, _COMPACTS = "_ChunkedLogProbFunction", "_use_triton"
# On our clone of its forward. Wrappers copy it.
_REPLACEMENT = "_kernelgraft_head"


class HeadCall(NamedTuple):
    """The arguments of its head's autograd function."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None = None
    score_ids: Tensor | None = None
    # Since TRL 1.21. Only so many rows of the weight are scored.
    vocab_size: int | None = None


class HeadOutput(NamedTuple):
    log_probs: Tensor
    entropy: Tensor | None
    log_sum_sq_probs: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None
    score_log_probs: Tensor | None


@dataclass
class ChunkedHead:
    """The head in one model's forward, with what its trainer asked of it."""

    namespace: dict[str, Any]
    outputs: tuple[str, ...]
    in_float32: bool

    @property
    def function(self) -> Any:
        return self.namespace[_FUNCTION]


def count_of_arguments(function: Any) -> int:
    """How many of `HeadCall`'s its head takes. Raises `Unsupported` if it takes any other."""
    names = tuple(inspect.signature(function.forward).parameters)[1:]
    if names not in (HeadCall._fields, HeadCall._fields[:-1]):
        raise Unsupported(Code.FORMULA, f"it takes {', '.join(names)}")
    return len(names)


def _is_trls(function: Any) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith("trl.") or hasattr(function, _REPLACEMENT)


def has_chunked_head(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return forward is not None and _is_trls(inspect.unwrap(forward, stop=_is_trls))


def chunked_head_of(module: nn.Module) -> ChunkedHead | None:
    """None unless its forward is on `module`, with nothing around it."""
    forward = getattr(vars(module).get("forward"), "__func__", None)
    if forward is None or not _is_trls(forward) or hasattr(forward, _REPLACEMENT):
        return None
    if _FUNCTION not in names_in(forward.__code__) & forward.__globals__.keys():
        return None
    settings = inspect.getclosurevars(forward).nonlocals
    return ChunkedHead(
        forward.__globals__, settings.get("outputs", ()), bool(settings.get("cast_lm_head_to_fp32"))
    )


def replace_head(module: nn.Module, replacement: Any) -> None:
    """For this module alone."""
    forward = vars(module)["forward"].__func__
    # With this, it hands its head only the tokens that count, on any device. Otherwise it reads the padding.
    compacting = {name: lambda device: True for name in names_in(forward.__code__) & {_COMPACTS}}
    clone = rebind(forward, {_FUNCTION: replacement, **compacting}, helpers=False)
    vars(clone).update(vars(forward), **{_REPLACEMENT: replacement})
    module.forward = MethodType(clone, module)


def replacement_in(module: nn.Module) -> Any:
    forward = vars(module).get("forward")
    return forward and getattr(inspect.unwrap(forward, stop=_is_trls), _REPLACEMENT, None)


def other_models(trainer: Any) -> Iterator[tuple[Any, bool]]:
    """What a trainer has under the names of its reference and its teachers, and which of them teach."""
    yield getattr(trainer, "ref_model", None), False
    yield getattr(trainer, "teacher_model", None), True
    teachers = getattr(trainer, "teacher_models", None)
    for teacher in teachers.values() if isinstance(teachers, dict) else ():
        yield teacher, True


def config_in_place_of(arguments: object, frame: FrameType | None) -> str | None:
    """The name of the config class, if `frame` is a constructor of its trainers and `arguments` are none."""
    if frame is None or frame.f_code.co_name != "__init__" or _is_of_its_classes(arguments):
        return None
    home, trainer = frame.f_globals.get("__name__", ""), frame.f_locals.get("self")
    names = [cls.__name__ for cls in type(trainer).__mro__ if cls.__module__ == home]
    if not home.startswith("trl.") or not names or not names[0].endswith("Trainer"):
        return None
    return f"{names[0].removesuffix('Trainer')}Config"


def _is_of_its_classes(thing: object) -> bool:
    return any(cls.__module__.startswith("trl.") for cls in type(thing).__mro__)


def is_trainer(trainer: object) -> bool:
    return _is_of_its_classes(trainer)
