"""A language model without its layers, on which the probes watch what it does after them."""

import inspect
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ...graft.fallbacks import Code, Unsupported
from ...graft.probe import WIDTH, noise, probe_copy, small_linear
from ...graft.proxy import Proxy
from ...graft.swap import Forward
from ...kernels.runtime.torch_private import children_of
from .deferred import unknown_loss
from .head import path_to_head

# A float32 sum over a real vocabulary is off by as much as a probe tolerates.
VOCABULARY = WIDTH


class _Output:
    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _Stub(nn.Module):
    """Takes the place of a child with weights. It has that child's settings, and none of its code."""

    def __init__(self, real: nn.Module, small: "ProbeModel") -> None:
        super().__init__()
        # In a tuple, or `real` would become a child.
        self._stands_for: tuple[Any, ProbeModel] = real, small

    def __getattr__(self, name: str) -> Any:
        real, small = vars(self)["_stands_for"]
        if name in children_of(real):
            return _Stub(children_of(real)[name], small)
        return vars(real)[name] if name in vars(real) else super().__getattr__(name)

    def __getitem__(self, index: int) -> "_Stub":
        real, small = self._stands_for
        return _Stub(real[index], small)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        from transformers import PreTrainedModel

        real, small = self._stands_for
        if any(isinstance(part, PreTrainedModel | nn.ModuleList) for part in real.modules()):
            small.body_calls += 1
            return _Output(small.hidden)
        # We do not know what it does, so it does what no probe could mistake for harmless.
        return args[0].sin() + args[0].mean(-2, keepdim=True)


class ProbeModel:
    """`model` is the small copy. Whatever it is given, its body returns `hidden`."""

    def __init__(self, module: nn.Module, upstream: Forward) -> None:
        self.upstream, self.parameters = upstream, inspect.signature(upstream).parameters
        path = path_to_head(module)
        if path is None or "labels" not in self.parameters:
            raise Unsupported(
                Code.HEAD, "it has no language head" if path is None else "its forward takes no labels"
            )
        for name, parameter in list(self.parameters.items())[1:]:
            needed = (
                parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            )
            if needed and name not in ("input_ids", "inputs_embeds", "labels"):
                raise unknown_loss(f"its forward needs {name}, so we cannot probe its loss")
        self.hidden = (noise(1, 6, WIDTH // 4) * 4).requires_grad_()
        self.head, self.body_calls = small_linear(WIDTH // 4, VOCABULARY), 0
        self.model = self._along(module, path)
        vars(self.model)["get_output_embeddings"] = lambda: self.head
        # A custom loss function is a fallback at call time, and may be gone by then.
        vars(self.model).pop("_loss_function", None)

    def _along(self, module: nn.Module, path: tuple[str, ...]) -> nn.Module:
        children = {name: self._beside(child) for name, child in children_of(module).items()}
        below = children_of(module)[path[0]]
        children[path[0]] = self._along(below, path[1:]) if path[1:] else self.head
        return probe_copy(module, children=children)

    def _beside(self, child: Any) -> Any:
        if child is None:
            return None
        has_more = itertools.chain(child.children(), child.parameters(), child.buffers())
        return probe_copy(child) if next(has_more, None) is None else _Stub(child, self)

    def calls(self) -> list[dict[str, Any]]:
        """The keywords of a plain call, and of one with the loss's options."""
        labels = torch.tensor([[0, 1, -100, VOCABULARY - 1, 2, -100]])
        tokens = self.parameters.get("input_ids")
        embeds = "inputs_embeds" in self.parameters and (tokens is None or tokens.default is None)
        plain: dict[str, Any] = {"inputs_embeds": self.hidden} if embeds else {"input_ids": labels.abs()}
        plain |= {"labels": labels, "return_dict": True, "output_router_logits": False}
        options: dict[str, Any] = {"labels": labels.abs() % 5, "shift_labels": labels.abs() % 3}
        options |= {"ignore_index": 1, "num_items_in_batch": 7}
        # Such a model gives its loss `shift_labels` itself.
        if getattr(self.model.config, "is_encoder_decoder", False):
            del options["shift_labels"]
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())
        return [
            {name: value for name, value in given.items() if takes_any or name in self.parameters}
            for given in (plain, plain | options)
        ]

    def run_upstream(self, given: dict[str, Any]) -> Any:
        def loss_function(
            logits: Tensor, labels: Any, vocab_size: Any = None, *args: Any, **kwargs: Any
        ) -> Any:
            # The config still has the real vocabulary.
            return self.model.loss_function(logits, labels, logits.shape[-1], *args, **kwargs)  # type: ignore[operator]

        return self.upstream(Proxy(self.model, loss_function=loss_function), **given)
