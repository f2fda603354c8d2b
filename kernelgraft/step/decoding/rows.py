"""The rows of one generation, as they advance and end."""

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from ...kernels.runtime.plan import power_of_two
from ..graphs import capture
from ..packing.unpad import bucket
from .cache import PagedCache
from .steps import Steps

# Matmuls are no faster on fewer rows than this. A graph of fewer rows repays its capture after so many steps.
FEWEST_ROWS, STEPS_TO_SHRINK = 8, 256


def size_for(rows: int) -> int:
    return bucket(rows, least_step=1, sizes=2)


class Rows:
    """`steps` has been loaded with them. They may make `remaining` further tokens."""

    def __init__(
        self, model: Any, steps: Steps, cache: PagedCache, count: int, remaining: int,
        pool: Callable[[], capture.Pool],
    ) -> None:  # fmt: skip
        self.model, self.steps, self.cache, self.pool = model, steps, cache, pool
        self.size, self.column, self.remaining = size_for(count), cache.prompt, remaining
        self.running, self.device = numpy.ones(count, bool), steps.mask.device
        # The call's row for each of the step's. Once they differ, on the device too, and the other way round.
        self.order = numpy.arange(count)
        self.moved: tuple[Tensor, Tensor] | None = None
        # The logits of a step that has been started, and what makes the current stream wait for them.
        self.started: tuple[Tensor, Callable[[], None]] | None = None
        self.replayed = 0
        self._point_cursor()

    @property
    def made(self) -> int:
        """The steps that have run."""
        return self.column - self.cache.prompt

    def _point_cursor(self) -> None:
        rows = numpy.full(self.steps.size, -1, numpy.int32)
        rows[: len(self.order)] = numpy.where(self.running[self.order], self.order, -1)
        self.steps.cursor.rows.copy_(torch.from_numpy(rows), non_blocking=True)

    def end(self, ended: numpy.ndarray) -> None:
        """These rows' logits no longer matter. They skip attention at once, and leave when that pays."""
        has_changed = (ended & self.running).any()
        self.running &= ~ended
        fewer, steps = max(power_of_two(int(self.running.sum())), FEWEST_ROWS), self.steps
        if fewer < self.size:
            steps.wanted[fewer] += 1
            if fewer in steps.graphs or steps.wanted[fewer] >= STEPS_TO_SHRINK:
                stay = numpy.flatnonzero(self.running[self.order])
                steps.gather(torch.from_numpy(stay).to(self.device))
                self.size, self.order, has_changed = fewer, self.order[stay], True
                places = numpy.zeros(len(self.running), numpy.int64)
                places[self.order] = numpy.arange(len(stay))
                self.moved = (
                    torch.from_numpy(self.order).to(self.device),
                    torch.from_numpy(places).to(self.device),
                )
        if has_changed:
            self._point_cursor()

    def reorder(self, beams: Tensor) -> None:
        self.cache.reorder(beams.cpu().numpy(), self.column)
        self.steps.gather(beams.to(self.device))

    def _feed(self, sequences: Tensor) -> None:
        self.cache.reserve(self.running, self.column, self.remaining)
        tokens = sequences[:, -1:].to(self.device)
        self.steps.inputs["input_ids"][: len(self.order)] = (
            tokens if self.moved is None else tokens[self.moved[0]]
        )

    def start(self, sequences: Tensor) -> None:
        """Replay the next step beside the current stream, so that the loop's syncs do not wait for it."""
        if self.size in self.steps.graphs:
            self._feed(sequences)
            graph, logits = self.steps.graphs[self.size]
            self.started = logits, self.pool().replay_aside(graph)

    def wait(self) -> Tensor | None:
        """The logits of the step that has been started, if one has."""
        if self.started is None:
            return None
        logits, wait = self.started
        wait()
        self.started = None
        return logits

    def advance(self, sequences: Tensor) -> Tensor:
        """The logits for each row's next token, which the next step overwrites."""
        logits = None
        if self.size not in self.steps.graphs:
            self._feed(sequences)
            with torch.inference_mode(False), torch.no_grad():
                logits = self.steps.run_or_capture(self.model, self.size, self.remaining, self.pool)
        if logits is None:
            if self.started is None:
                self.start(sequences)
            logits, self.replayed = self.wait(), self.replayed + 1
        assert logits is not None
        self.column, self.remaining = self.column + 1, self.remaining - 1
        return logits[: len(self.running)] if self.moved is None else logits[self.moved[1]]
