"""Reading a small result on the host without emptying the device's queue."""

from typing import Any

import torch
from torch import Tensor


class Later:
    """Starts a copy to the host. `get` waits for that copy alone, and not for what was queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def get(self) -> Any:
        if self._done is not None:
            self._done.synchronize()
        return self._copy.tolist()
