"""A padded batch with an image in each row, for a shrunken image-text model of any type.

No processor fits a shrunken tower. So each usual form of the pixels is tried with each count of image tokens,
until the unpatched model takes one and its loss depends on the pixels.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

Batch = dict[str, Any]
# The patches along an image's side, and the most tokens that a model may make of them.
SIDE, MOST_TOKENS = 4, 40
# Above the batch's text, and within the shrunken vocabulary.
IMAGE_TOKEN = 400


def _first(size: Any) -> int:
    return size if isinstance(size, int) else size[0]


def fit_tower(config: Any) -> None:
    """Give a shrunken config small images, and a tower whose output fits its text model."""
    tower, text = getattr(config, "vision_config", None), config.get_text_config()
    if not hasattr(tower, "patch_size"):
        return
    patch = _first(tower.patch_size)
    changes = {
        **dict.fromkeys(("out_hidden_size", "text_hidden_size", "output_proj_dims"), text.hidden_size),
        **dict.fromkeys(("image_token_id", "image_token_index"), IMAGE_TOKEN),
        **{name: [0] for name in ("deepstack_visual_indexes", "fullatt_block_indexes")},
        "image_size": SIDE * patch,
        "image_grid_pinpoints": [[SIDE * patch] * 2],
        "mm_tokens_per_image": 4,
        "pooling_kernel_size": 2,
    }
    if "head_dim" in vars(tower):
        tower.head_dim = tower.hidden_size
    if hasattr(tower, "embed_dim") and hasattr(tower, "spatial_merge_size"):
        # Qwen2-VL's name for the output's width.
        tower.hidden_size = text.hidden_size
    if hasattr(tower, "projector_input_dim"):
        # Llama 4's adapter reads four patches at once.
        tower.intermediate_size, tower.vision_output_dim = 4 * tower.hidden_size, tower.projector_output_dim
        tower.projector_input_dim = tower.projector_output_dim
    for part in (config, tower):
        for name in vars(part).keys() & changes:
            is_pair = name == "image_size" and not isinstance(vars(part)[name], int)
            vars(part)[name] = [changes[name]] * 2 if is_pair else changes[name]


def _forms(tower: Any, images: int) -> Iterator[Batch]:
    patch = _first(tower.patch_size)
    side, width = SIDE * patch, 3 * patch**2
    frames = _first(getattr(tower, "temporal_patch_size", 1))
    grid = torch.tensor([[1, SIDE, SIDE]] * images)
    for shape in ((frames * width,), (3, patch, patch)):
        merges = {"image_merge_sizes": torch.full((images,), 2)}
        yield {"pixel_values": torch.randn(images * SIDE**2, *shape), "image_grid_thw": grid, **merges}
    yield {"pixel_values": torch.randn(images, 3, side, side)}
    for tiles in ((), (1,), (2,)):
        sizes = torch.full((images, 2), side)
        yield {"pixel_values": torch.randn(images, *tiles, 3, side, side), "image_sizes": sizes}
    yield {
        "pixel_values": torch.randn(images, SIDE**2, width),
        "image_position_ids": torch.cartesian_prod(*[torch.arange(SIDE)] * 2).repeat(images, 1, 1),
        "spatial_shapes": torch.full((images, 2), SIDE),
        "pixel_attention_mask": torch.ones(images, SIDE**2, dtype=torch.long),
    }


def _with_image_tokens(text: Batch, count: int) -> Batch:
    """Put the image after each row's first token."""

    def around(values: Tensor, filler: int) -> Tensor:
        return torch.cat((values[:, :1], values.new_full((len(values), count), filler), values[:, 1:]), 1)

    fillers = {"input_ids": IMAGE_TOKEN, "attention_mask": 1, "labels": -100}
    batch = text | {name: around(text[name], filler) for name, filler in fillers.items()}
    types = (batch["input_ids"] == IMAGE_TOKEN).long()
    return batch | {"token_type_ids": types, "mm_token_type_ids": types}


def with_images(model: Any, text: Batch) -> Batch | None:
    """`text` with an image in each row, or None if the model takes none of our forms."""
    tower = getattr(model.config, "vision_config", None)
    # Florence-2's tower has a patch size for each stage, and is too slow to search with.
    if not hasattr(tower, "patch_size") or hasattr(tower, "patch_stride"):
        return None
    names = {*inspect.signature(model.forward).parameters, *text}
    torch.manual_seed(0)
    for form in _forms(tower, len(text["input_ids"])):
        for count in range(1, MOST_TOKENS + 1):
            given = form | _with_image_tokens(text, count)
            batch = {name: x.to(model.device) if torch.is_tensor(x) else x for name, x in given.items()}
            batch = {name: value for name, value in batch.items() if name in names}
            with contextlib.suppress(Exception):
                pixels = batch["pixel_values"].clone().requires_grad_()
                (gradient,) = torch.autograd.grad(model(**batch | {"pixel_values": pixels}).loss, pixels)
                if gradient.any() and gradient.isfinite().all():
                    return batch
    return None
