"""Count the memory of the tensors that a block of code makes, on any device."""

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {
            StorageWeakRef(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if type(x) is Tensor
        }
        for storage in (x.untyped_storage() for x in tree_leaves(result) if type(x) is Tensor):
            if StorageWeakRef(storage) not in given:
                self.sizes[StorageWeakRef(storage)] = storage.nbytes()
        return result

    def largest(self):
        return max(self.sizes.values())

    def still_held(self):
        return sum(size for storage, size in self.sizes.items() if not storage.expired())
