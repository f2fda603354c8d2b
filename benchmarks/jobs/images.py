"""An image at the start of each row, in the form that Qwen-VL's processor gives."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelgraft.commands.bench.timing.batches import IGNORED, Row


@dataclass(frozen=True)
class Image:
    """A square of `side` by `side` tokens."""

    side: int

    @property
    def tokens(self) -> int:
        """Its tokens in a row, with the two that mark its start and end."""
        return self.side**2 + 2

    def before(self, row: Row, config: Any) -> Row:
        marks = config.vision_start_token_id, config.vision_end_token_id
        image = torch.tensor([marks[0], *[config.image_token_id] * self.side**2, marks[1]])
        return {
            "input_ids": torch.cat([image, row["input_ids"]]),
            "labels": torch.cat([torch.full_like(image, IGNORED), row["labels"]]),
        }

    def collator(self, collate: Callable[[list[Row]], Row], config: Any) -> Callable[[list[Row]], Row]:
        """Add the pixels to `collate`'s batches. They are drawn once, so that a step does not pay for it."""
        tower = config.vision_config
        patches = self.side * tower.spatial_merge_size
        width = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2

        @functools.cache
        def pixels(images: int) -> Tensor:
            generator = torch.Generator().manual_seed(0)
            return torch.randn(images * patches**2, width, generator=generator).bfloat16()

        def with_pixels(rows: list[Row]) -> Row:
            batch = collate(rows)
            return batch | {
                "pixel_values": pixels(len(rows)),
                "image_grid_thw": torch.tensor([[1, patches, patches]] * len(rows)),
                "mm_token_type_ids": (batch["input_ids"] == config.image_token_id).int(),
            }

        return with_pixels


def text_vocabulary(config: Any) -> int:
    """The number of ids below those that stand for images and videos."""
    names = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
    size = config.get_text_config().vocab_size
    return min(size, *(getattr(config, name, None) or size for name in names))
