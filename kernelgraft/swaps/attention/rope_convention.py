"""The conventions that a model's RoPE helper may follow, and how our kernel is called for each."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...graft.fallbacks import Code, Unsupported, quiet, unsupported_tensor
from ...graft.libraries.hub import function_in
from ...graft.probe import WIDTH, compare, first_accepted, noise, run_probe
from ...graft.records import note_fallback
from ...kernels import rope
from ...kernels.runtime.device import autocast_dtype

KERNEL = "rope"
NOTHING_ROTATED = "it rotates nothing"
COS, SIN, COMPLEX, HEADS_DIM = "cos", "sin", "freqs_cis", "unsqueeze_dim"

# Which elements pair up. The last kind reads neighbours, and writes them as halves.
HALVES, NEIGHBOURS, NEIGHBOURS_TO_HALVES = "halves", "neighbours", "neighbours to halves"
# What a table holds a value for: each element, each pair, or each pair and then all of them again.
ELEMENTS, PAIRS, PAIRS_TWICE = "elements", "pairs", "pairs twice"


@dataclass(frozen=True)
class Convention:
    pairing: str = HALVES
    tables: str = ELEMENTS
    # Whether shorter tables rotate a head's end, and not its start.
    trailing: bool = False
    # Whether float32 tables leave 16-bit queries as they are, or widen them.
    keeps_dtype: bool = False
    # For a helper that has no argument for it.
    heads_dim: int = 1
    # Whether the helper also takes [tokens, heads, size] with tables of [tokens, size], as in vision towers.
    unbatched: bool = False
    # Whether it takes such tables for [batch, heads, tokens, size], when told that the heads come first.
    shares_tables: bool = False
    # Whether it returns the queries alone when it is given no keys.
    keys_optional: bool = False

    def _by_element(self, table: Tensor) -> Tensor:
        if self.tables == ELEMENTS:
            return table
        pairs = table if self.tables == PAIRS else table[..., : table.shape[-1] // 2]
        return pairs.repeat_interleave(2, -1) if self.pairing == NEIGHBOURS else pairs.tile(2)

    def fallback(self, rotated: list[Tensor], cos: Tensor, sin: Tensor, heads_dim: int) -> Unsupported | None:
        if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
            return Unsupported(Code.ARGUMENT, "the rotary frequencies are being trained")
        if cos.shape[-1] == 0:
            return quiet(Code.MODULE, NOTHING_ROTATED)
        rotary = cos.shape[-1] * (2 if self.tables == PAIRS else 1)
        usual = cos.ndim == 3 and sin.shape == cos.shape and heads_dim in (1, 2) and rotary % 2 == 0
        if usual and rotated[0].ndim == rotated[-1].ndim == 4:
            q, k = rotated[0].shape, rotated[-1].shape
            rows, tokens, size = q[0], q[3 - heads_dim], q[3]
            fits = cos.shape[0] in (1, rows) and cos.shape[1] in (1, tokens) and rotary <= size
            if fits and (k[0], k[3 - heads_dim], k[3]) == (rows, tokens, size):
                return unsupported_tensor(cos, sin, *rotated)
        return Unsupported(Code.ARGUMENT, "RoPE was given tensors of other shapes than usual")

    def rotate(self, rotated: list[Tensor], cos: Tensor, sin: Tensor, heads_dim: int) -> tuple[Any, Any]:
        q, tokens = rotated[0], rotated[0].shape[3 - heads_dim]
        if self.tables != ELEMENTS:
            cos, sin = self._by_element(cos), self._by_element(sin)
        if cos.shape[1] != tokens:
            cos, sin = cos.expand(-1, tokens, -1), sin.expand(-1, tokens, -1)
        if self.pairing == NEIGHBOURS_TO_HALVES:
            rotated = [x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in rotated]
        dtype = None
        if not self.keeps_dtype:
            # Attention would cast a wider result back to the autocast dtype.
            dtype = q.dtype if q.dtype == autocast_dtype(q) else torch.promote_types(q.dtype, cos.dtype)
        return rope(
            rotated[0], rotated[1] if len(rotated) > 1 else None, cos, sin,
            interleaved=self.pairing == NEIGHBOURS, start=q.shape[3] - cos.shape[2] if self.trailing else 0,
            heads_dim=heads_dim, output_dtype=dtype,
        )  # fmt: skip


class RopeHelper:
    """Upstream's RoPE function. It takes one or two tensors, and then the tables."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        parameters = inspect.signature(function_in(original)).parameters
        self.names = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        self.tables = (COMPLEX,) if COMPLEX in parameters else (COS, SIN)
        self.rotated = list(itertools.takewhile(lambda name: name not in self.tables, self.names))
        if len(self.rotated) not in (1, 2) or not parameters.keys() >= set(self.tables):
            raise Unsupported(
                Code.FORMULA, f"its RoPE helper takes {', '.join(parameters)}, and not queries and tables"
            )
        self.known = {*self.rotated, *self.tables, HEADS_DIM}

    def replacement(self, convention: Convention) -> Callable[..., Any]:
        original, names, defaults, known = self.original, self.names, self.defaults, self.known
        rotated_names, is_complex = self.rotated, self.tables == (COMPLEX,)

        def rotate(*args: Any, **kwargs: Any) -> Any:
            given = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
            rotated = [given[name] for name in rotated_names if given[name] is not None]
            cos, sin = (given[COMPLEX].real, given[COMPLEX].imag) if is_complex else (given[COS], given[SIN])
            heads_dim = given.get(HEADS_DIM, convention.heads_dim) % 4
            unbatched = convention.unbatched and (rotated[0].ndim, cos.ndim) == (3, 2)
            if unbatched := unbatched and given.get(HEADS_DIM, 1) == 1:
                rotated, cos, sin, heads_dim = [x[None] for x in rotated], cos[None], sin[None], 2
            elif convention.shares_tables and cos.ndim == 2 and heads_dim == 0:
                cos, sin, heads_dim = cos[None], sin[None], 1
            fallback = convention.fallback(rotated, cos, sin, heads_dim)
            for name in given:
                if name not in known and (name not in defaults or given[name] is not defaults[name]):
                    fallback = Unsupported(Code.ARGUMENT, f"RoPE was given the unknown argument {name}")
            if len(rotated) < len(rotated_names) and not convention.keys_optional:
                fallback = quiet(Code.ARGUMENT, "RoPE was given no keys")
            if fallback is not None:
                note_fallback(KERNEL, fallback)
                return original(*args, **kwargs)
            q, k = convention.rotate(rotated, cos, sin, heads_dim)
            if unbatched:
                q, k = q.squeeze(0), None if k is None else k.squeeze(0)
            return q if k is None else (q, k)

        return rotate

    def _inputs(self, width: int, heads_dim: int, dtype: torch.dtype) -> dict[str, Any]:
        shapes = [(2, heads, 3, WIDTH) if heads_dim == 1 else (2, 3, heads, WIDTH) for heads in (4, 2)]
        given: dict[str, Any] = {HEADS_DIM: heads_dim} if HEADS_DIM in self.names else {}
        for name, shape in zip(self.rotated, shapes, strict=False):
            given[name] = noise(*shape).to(dtype).requires_grad_()
        cos, sin = noise(2, 3, width), noise(2, 3, width)
        return given | (
            {COMPLEX: torch.complex(cos, sin)} if COMPLEX in self.tables else {COS: cos, SIN: sin}
        )

    def _calls(self, heads_dim: int, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
        """Probe inputs, with tables of each length that the helper accepts."""
        for width in (WIDTH, WIDTH // 2, WIDTH // 4):
            given = self._inputs(width, heads_dim, dtype)
            try:
                self.original(**given)
            except RuntimeError:
                continue
            yield given

    def _compare(self, convention: Convention, calls: list[dict[str, Any]]) -> None:
        ours = self.replacement(convention)
        for given in calls:
            leaves = [
                given[name] for name in self.rotated if getattr(given[name], "dtype", None) == torch.float32
            ]
            compare(lambda: self.original(**given), lambda: ours(**given), leaves)  # noqa: B023

    def convention(self) -> Convention:
        """The convention in which the kernel agrees with it. Raises `Unsupported` if there is none."""
        dims = [dim for dim in (1, 2) if next(self._calls(dim, torch.float32), None) is not None]
        if not dims:
            raise Unsupported(Code.FORMULA, "its RoPE helper takes tensors of other shapes than usual")
        calls = [
            call
            for dtype in (torch.float32, torch.bfloat16)
            for dim in dims
            for call in self._calls(dim, dtype)
        ]
        options = itertools.product(
            (HALVES, NEIGHBOURS, NEIGHBOURS_TO_HALVES),
            (ELEMENTS, PAIRS_TWICE, PAIRS),
            (False, True),
            (False, True),
        )
        conventions = (Convention(*option, dims[0]) for option in options)
        found = first_accepted(conventions, lambda convention: self._compare(convention, calls))
        for setting, its_calls in self._other_forms(calls).items():
            wider = replace(found, **{setting: True})  # type: ignore[arg-type]
            if its_calls and run_probe(functools.partial(self._compare, wider, its_calls)) is None:
                found = wider
        return found

    def _other_forms(self, calls: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
        """Probe inputs, by the setting of a convention that takes them."""
        q, table = self.rotated[0], self.tables[0]
        return {
            "unbatched": [
                {name: 1 if name == HEADS_DIM else x[0] for name, x in call.items()}
                for call in calls
                if call[q].shape[1] == call[table].shape[1]
            ],
            "shares_tables": [
                call | {name: call[name][0] for name in self.tables} | {HEADS_DIM: 0}
                for call in calls
                if call.get(HEADS_DIM) == 1
            ],
            "keys_optional": [call | dict.fromkeys(self.rotated[1:]) for call in calls if self.rotated[1:]],
        }
