"""Tiny image-text models, and padded batches with an image in each row."""

import dataclasses

import torch

from support import DEVICE
from support.models import GEMMA3, GEMMA4, LLAMA, LLAMA4, QWEN3_5, QWEN3_VL, QWEN4
from support.steps import collate, records

# No byte of the text has this value.
IMAGE = 129
TOWER = {
    "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2,
    "image_size": 8, "patch_size": 2, "initializer_range": 0.1,
}  # fmt: skip
GRID_TOWER = QWEN3_5.vision | {"initializer_range": 0.1}


def _row(like, model_type, vision, **outer):
    outer = {"image_token_id": IMAGE, **outer}
    return dataclasses.replace(like, model_type=model_type, vision=vision, outer=outer)


# These towers take the images end to end.
QWEN3_VL_IMAGES = _row(QWEN3_VL, "qwen3_vl", GRID_TOWER | {"deepstack_visual_indexes": [0]})
QWEN2_VL = _row(
    QWEN3_VL, "qwen2_vl", {"depth": 1, "embed_dim": 16, "hidden_size": 48, "num_heads": 2, "patch_size": 2}
)
QWEN2_VL = dataclasses.replace(
    QWEN2_VL, config=QWEN2_VL.config | {"num_attention_heads": 3, "num_key_value_heads": 1}
)
QWEN2_5_VL = _row(
    QWEN2_VL, "qwen2_5_vl", GRID_TOWER | {"depth": 2, "window_size": 4, "fullatt_block_indexes": [1]}
)
PACKING = [
    QWEN3_VL_IMAGES,
    QWEN2_VL,
    QWEN2_5_VL,
    *(_row(r, r.model_type, GRID_TOWER) for r in (QWEN3_5, QWEN4)),
]
# These take a row for each image.
GEMMA3_IMAGES = _row(GEMMA3, "gemma3", TOWER | {"vision_use_head": False}, mm_tokens_per_image=4)
GEMMA4_IMAGES = _row(
    GEMMA4,
    "gemma4",
    TOWER | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 4},
)
LLAMA4_IMAGES = _row(
    LLAMA4,
    "llama4",
    TOWER
    | {"intermediate_size": 64}
    | dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 24),
)
LLAVA = _row(LLAMA, "llava", TOWER | {"image_size": 4}, vision_feature_layer=-1)
BY_ROW = [GEMMA3_IMAGES, GEMMA4_IMAGES, LLAMA4_IMAGES, LLAVA]


def collate_with_images(config, rows):
    """An image follows each row's first token. Where a tower takes a grid, the images differ in size."""
    tower, generator = config.vision_config, torch.Generator().manual_seed(sum(rows[0]["input_ids"]))
    counts, extras = [4] * len(rows), {}
    if hasattr(tower, "spatial_merge_size"):
        grids = torch.tensor([[1, 4, 2 + 2 * (place % 3)] for place in range(len(rows))])
        counts, shape = (grids.prod(1) // 4).tolist(), (int(grids.prod(1).sum()), 24)
        extras = {"image_grid_thw": grids}
    elif config.model_type == "gemma4":
        shape = len(rows), 16, 12
        extras = {"image_position_ids": torch.cartesian_prod(*[torch.arange(4)] * 2).repeat(len(rows), 1, 1)}
    else:
        shape = len(rows), 3, tower.image_size, tower.image_size
    fillers = {"input_ids": IMAGE, "labels": -100}
    batch = collate([
        {name: [row[name][0], *[filler] * count, *row[name][1:]] for name, filler in fillers.items()}
        for row, count in zip(rows, counts, strict=True)
    ])  # fmt: skip
    if extras or config.model_type == "gemma3":
        extras["mm_token_type_ids" if extras else "token_type_ids"] = (batch["input_ids"] == IMAGE).long()
    return batch | extras | {"pixel_values": torch.rand(shape, generator=generator)}


def image_batch(model, size=3):
    return {name: x.to(DEVICE) for name, x in collate_with_images(model.config, records(size)).items()}
