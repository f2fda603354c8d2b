"""Spare Trainer its walks over the module tree at each step: for the mode, the FLOPs, clipping and zeroing.

A flat list answers in place of a walk, for as long as a check without Python frames finds the tree unchanged.
The answer comes from a method that is set on the model just before Trainer's call, and is gone once called.
"""

import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import chain, repeat
from operator import attrgetter, contains, is_, itemgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel, Trainer
from transformers.modeling_utils import ModuleUtilsMixin
from transformers.trainer_callback import CallbackHandler

from ..graft.code import is_stock
from ..kernels.runtime.torch_private import CHILDREN, PARAMETERS

# The classes whose versions of these methods we know. With any other version in the tree, Trainer walks.
_KNOWN = (nn.Module, ModuleUtilsMixin, PreTrainedModel, DistributedDataParallel)
_SETS_MODE = ("train", "children", "named_children", "__setattr__")
_LISTS = ("named_modules", "modules", "named_parameters", "parameters")

_CHILDREN, _PARAMETERS, _TRAINING = itemgetter(CHILDREN), itemgetter(PARAMETERS), attrgetter("training")


class _FlatTree:
    """The modules and parameters under a root, in the order of PyTorch's own walk."""

    def __init__(self, root: nn.Module) -> None:
        self.modules, self.parameters = list(root.modules()), list(root.parameters())
        self.dicts = list(map(vars, self.modules))
        self.models = [module for module in self.modules if isinstance(module, PreTrainedModel)]
        self.classes = {base for cls in set(map(type, self.modules)) for base in cls.__mro__[:-1]}
        # A scripted module keeps its tables in C++.
        tables = (own.get(name) for own in self.dicts for name in (CHILDREN, PARAMETERS))
        self.usable = all(isinstance(table, dict) for table in tables) and self.is_plain(_LISTS)
        self.layout, self.entries = self._read() if self.usable else ([], [])
        # What the last real `train` left, and the sizes that the last real count saw, with its result.
        self.kernels_in_training: list[Any] | None = None
        self.count: tuple[list[int], int] | None = None

    def _read(self) -> tuple[list[Any], list[Any]]:
        tables = [*map(_CHILDREN, self.dicts), *map(_PARAMETERS, self.dicts)]
        filled = list(filter(None, tables))
        layout = [*map(type, self.modules), *map(len, tables), *chain.from_iterable(filled)]
        return layout, list(chain.from_iterable(map(dict.values, filled)))

    def holds(self) -> bool:
        layout, entries = self._read()
        # By identity, since `==` on tensors computes.
        return layout == self.layout and all(map(is_, entries, self.entries))

    def is_plain(self, names: tuple[str, ...]) -> bool:
        """Whether no class and no root overrides these methods, and no module the first, which recurses."""
        found = [(cls, vars(cls)[name]) for cls in self.classes for name in names if name in vars(cls)]
        return (
            all(cls in _KNOWN and is_stock(method, cls.__module__) for cls, method in found)
            and self.dicts[0].keys().isdisjoint(names)
            and not any(map(contains, self.dicts, repeat(names[0])))
        )

    def hub_kernels(self) -> list[Any]:
        """Besides the mode, `PreTrainedModel.train` acts on these."""
        return [
            getattr(model, name, None) for model in self.models for name in ("use_kernels", "kernels_mode")
        ]


class _CachedWalks:
    """Stands in for the model's walking methods during one epoch, after which it keeps nothing alive."""

    def __init__(self, trainer: Trainer, model: nn.Module) -> None:
        self.trainer, self.model = trainer, model
        # None for a root that lists its modules in a way of its own, as FSDP's wrapper does.
        self._trees: dict[int, _FlatTree | None] = {}
        self._shadowed: tuple[nn.Module, str] | None = None

    def _tree(self, root: nn.Module, methods: tuple[str, ...]) -> _FlatTree | None:
        """None unless these methods are the ones that we know."""
        tree = self._trees.get(id(root))
        if id(root) not in self._trees or (tree is not None and not tree.holds()):
            tree = _FlatTree(root)
            tree = self._trees[id(root)] = tree if tree.usable else None
        return tree if tree is not None and tree.is_plain(methods) else None

    def shadow(self, model: nn.Module, name: str) -> None:
        """Answer the next call of the model's method `name` with our own method of that name."""
        self.unshadow()
        if name in vars(model) or not hasattr(model, name):
            return

        def once(*args: Any, **kwargs: Any) -> Any:
            self.unshadow()
            return getattr(self, name)(model, *args, **kwargs)

        vars(model)[name], self._shadowed = once, (model, name)

    def unshadow(self) -> None:
        if self._shadowed is not None:
            (model, name), self._shadowed = self._shadowed, None
            vars(model).pop(name, None)

    def train(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        tree = None if args or kwargs else self._tree(model, _SETS_MODE)
        if tree is None:
            return model.train(*args, **kwargs)
        if tree.kernels_in_training != tree.hub_kernels() or not all(map(_TRAINING, tree.modules)):
            model.train()
            tree.kernels_in_training = tree.hub_kernels()
        return model

    def parameters(self, model: nn.Module, *args: Any, **kwargs: Any) -> Iterator[nn.Parameter]:
        tree = None if args or kwargs else self._tree(model, _LISTS)
        return model.parameters(*args, **kwargs) if tree is None else iter(tree.parameters)

    def num_parameters(self, model: Any, *args: Any, **kwargs: Any) -> int:
        method, tree = model.num_parameters, None
        is_trainers = not args and kwargs == {"exclude_embeddings": True}
        if is_trainers and getattr(method, "__func__", None) is ModuleUtilsMixin.num_parameters:
            # PEFT and other wrappers hand out the method of the model inside them.
            tree = self._tree(method.__self__, (*_LISTS, "num_parameters"))
        if tree is None:
            return method(*args, **kwargs)
        # A parameter keeps its identity when its `data` is replaced.
        sizes = list(map(Tensor.numel, tree.parameters))
        if tree.count is None or tree.count[0] != sizes:
            tree.count = sizes, method(**kwargs)
        return tree.count[1]

    def before_zero_grad(self) -> None:
        if getattr(self.model.zero_grad, "__func__", None) is nn.Module.zero_grad:
            self.shadow(self.model, "parameters")


_epoch: ContextVar[_CachedWalks | None] = ContextVar("epoch", default=None)


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    """A version of Transformers that lacks the method walks as before."""
    inner = getattr(owner, name, None)
    if inner is not None:

        @functools.wraps(inner)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            return around(inner, self, *args, **kwargs)

        setattr(owner, name, wrapper)


def _shadowing(name: str, inner: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    epoch = _epoch.get()
    if epoch is None or epoch.trainer is not trainer:
        return inner(trainer, *args, **kwargs)
    model: Any = trainer.model if name == "num_parameters" else epoch.model
    if name == "num_parameters" or any(value is model for value in (*args, *kwargs.values())):
        epoch.shadow(model, name)
    try:
        return inner(trainer, *args, **kwargs)
    finally:
        epoch.unshadow()


def _on_optimizer_step(
    inner: Callable[..., Any], handler: CallbackHandler, /, *args: Any, **kwargs: Any
) -> Any:
    """The loop itself calls `zero_grad`, and these are the last callbacks before it."""
    control, epoch = inner(handler, *args, **kwargs), _epoch.get()
    if epoch is not None and epoch.trainer.callback_handler is handler:
        epoch.before_zero_grad()
    return control


def _on_step_end(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In case a loop has not called `zero_grad` after all."""
    epoch = _epoch.get()
    if epoch is not None:
        epoch.unshadow()
    return inner(*args, **kwargs)


def install(has_flag: Callable[[Any], bool]) -> None:
    def run_epoch(inner: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
        model = kwargs.get("model", args[0] if args else None)
        if not has_flag(trainer.args) or not isinstance(model, nn.Module):
            return inner(trainer, *args, **kwargs)
        epoch = _CachedWalks(trainer, model)
        token = _epoch.set(epoch)
        try:
            return inner(trainer, *args, **kwargs)
        finally:
            _epoch.reset(token)
            epoch.unshadow()

    _wrap(Trainer, "_run_epoch", run_epoch)
    _wrap(Trainer, "training_step", functools.partial(_shadowing, "train"))
    _wrap(Trainer, "floating_point_ops", functools.partial(_shadowing, "num_parameters"))
    _wrap(Trainer, "_clip_grad_norm", functools.partial(_shadowing, "parameters"))
    _wrap(Trainer, "_get_grad_norm", functools.partial(_shadowing, "parameters"))
    _wrap(CallbackHandler, "on_optimizer_step", _on_optimizer_step)
    _wrap(CallbackHandler, "on_step_end", _on_step_end)
