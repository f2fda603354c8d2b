"""Two ranks in one process. The second is imitated, and holds the same shards."""

import pytest
import torch.distributed as dist


@pytest.fixture
def two_ranks(monkeypatch):
    """Yields a list that gets the name and size of each of FSDP's collectives."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    collectives = []

    def all_gather(output_tensor, input_tensor, *_, **__):
        collectives.append(("all-gather", output_tensor.numel()))
        output_tensor.view(2, -1).copy_(input_tensor.view(1, -1).clone())

    def scatter(output, input, *_, **__):
        collectives.append(("reduce-scatter", output.numel()))
        output.copy_(input.view(2, -1).sum(0))

    for name in ("all_gather_into_tensor", "all_gather_single"):
        monkeypatch.setattr(dist, name, all_gather, raising=False)
    for name in ("reduce_scatter_tensor", "reduce_scatter_single"):
        monkeypatch.setattr(dist, name, scatter, raising=False)
    monkeypatch.setattr(dist, "all_gather", lambda outputs, x, *_, **__: [y.copy_(x) for y in outputs])
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield collectives
    dist.destroy_process_group()
