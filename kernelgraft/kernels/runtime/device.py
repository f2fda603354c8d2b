"""The device layer: the only place that asks which hardware a tensor is on."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .torch_private import under_torch_func
from .triton_private import HAS_ASCEND_BACKEND, INTERPRETED, npu_cores

# PyTorch calls an AMD GPU "cuda" too.
CUDA_IS_NVIDIA = torch.version.hip is None

# An NPU needs the Triton of `triton-ascend`.
KERNEL_DEVICES = ("cuda", "npu") if HAS_ASCEND_BACKEND else ("cuda",)

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

SLOW_DOTS = "Triton uses no tensor cores on a GPU below sm_80"


@dataclass(frozen=True, eq=False)
class Device:
    """The limits from which launch plans are made."""

    cores: int
    warp_size: int = 32
    shared_bytes: int = 64 * 1024
    max_threads: int = 1024
    # The widest row that a program keeps on chip; wider ones are walked block by block.
    max_block: int = 16384
    max_programs: int = 2**31 - 1
    # Elements per tile, where the device and not the op decides.
    tile_elements: int | None = None
    # The fp8 dtypes to which one instruction clamps and rounds a float32.
    native_fp8: tuple[torch.dtype, ...] = ()
    # Where a program's tiles live in one buffer and not in registers: the room for those alive at once.
    buffer_bytes: int | None = None
    # The cores that can multiply matrices, where not all can.
    matrix_cores: int | None = None
    # Whether a loop of matmuls that feed each other may be pipelined. Triton 3.6 cannot compile one for AMD.
    pipelines_chains: bool = True
    multiplies_fp8: bool = False
    # Whether a matmul in Triton keeps up with the maker's library. It does on Hopper.
    own_matmuls: bool = False
    # Whether PyTorch's grouped matmul is one kernel, in bf16. Elsewhere it loops, and waits for the device.
    grouped_bf16: bool = False
    # Whether Triton's matmuls run on tensor cores. Below sm_80 they do not, though PyTorch's in float16 do.
    fast_dots: bool = True
    # Whether PyTorch multiplies bf16 matrices into a float32 one.
    widens_bf16: bool = True
    # Whether matmuls keep their results in tensor memory, of which a program gets 512 columns at most.
    tensor_memory: bool = False
    # Whether a kernel may hold NVIDIA's assembly.
    runs_ptx: bool = False

    @property
    def max_dot_programs(self) -> int:
        return self.matrix_cores or self.max_programs


def nvidia(capability: int, cores: int, shared_bytes: int) -> Device:
    return Device(
        cores,
        shared_bytes=shared_bytes,
        # For sm_89, Triton first truncates to float16.
        native_fp8=(torch.float8_e4m3fn, torch.float8_e5m2) if capability >= 90 else (),
        multiplies_fp8=capability >= 89,
        own_matmuls=capability == 90,
        grouped_bf16=capability // 10 in (9, 10),
        fast_dots=capability >= 80,
        widens_bf16=capability >= 80,
        tensor_memory=capability // 10 in (10, 11),
        runs_ptx=True,
    )


# A vector core's unified buffer on a 910B. The driver does not report it.
ASCEND_BUFFER_BYTES = 192 * 1024


def ascend(vector_cores: int, cube_cores: int) -> Device:
    """An NPU starts further programs only in further rounds, and its compiler keeps every tile twice."""
    return Device(
        vector_cores,
        max_programs=vector_cores,
        buffer_bytes=ASCEND_BUFFER_BYTES // 2,
        matrix_cores=cube_cores,
        pipelines_chains=False,
    )


# The interpreter pays per tile and hardly per element.
INTERPRETER = Device(cores=2, max_programs=2, tile_elements=1 << 15)


# Set to plan for other hardware than the tensors are on, as the tests do.
assumed: Device | None = INTERPRETER if INTERPRETED else None


def describe(device: torch.device) -> Device:
    return assumed or _measured(device)


@functools.cache
def _measured(device: torch.device) -> Device:
    if device.type == "npu":
        return ascend(*npu_cores(device.index))
    found = torch.cuda.get_device_properties(device)
    cores = found.multi_processor_count
    shared_bytes = getattr(found, "shared_memory_per_block_optin", found.shared_memory_per_block)
    if CUDA_IS_NVIDIA:
        return nvidia(10 * found.major + found.minor, cores, shared_bytes)
    return Device(cores, found.warp_size, shared_bytes, pipelines_chains=False)


class _ThreadState(threading.local):
    reference_only = False


_thread = _ThreadState()


@contextlib.contextmanager
def reference_only() -> Iterator[None]:
    """Make the ops that this thread calls run their PyTorch reference, in the interpreter too."""
    before, _thread.reference_only = _thread.reference_only, True
    try:
        yield
    finally:
        _thread.reference_only = before


def has_kernels(device: torch.device) -> bool:
    """Whether ops on `device` run Triton kernels. Elsewhere they run their PyTorch reference."""
    if INTERPRETED and device.type == "cpu":
        return torch.compiler.is_compiling() or not _thread.reference_only
    return device.type in KERNEL_DEVICES


@torch.compiler.assume_constant_result
def has_slow_dots(device: torch.device) -> bool:
    """Whether the kernels run on `device`, but make their matmuls without tensor cores."""
    return has_kernels(device) and not describe(device).fast_dots


def lacks_fast_dots(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a kernel of matmuls cannot run there, or would be slower than PyTorch's own ops."""
    return INTERPRETED or dtype not in KERNEL_DTYPES or not has_kernels(device) or has_slow_dots(device)


def kernel_device() -> torch.device | None:
    """This machine's accelerator, if it has one that runs the kernels."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return found if found is not None and found.type in KERNEL_DEVICES else None


def device_name(device: torch.device) -> str:
    if device.type not in KERNEL_DEVICES:
        return device.type
    return f"{device.type}, {getattr(torch, device.type).get_device_name(device.index)}"


def uses_kernels(op: str, first: Tensor, *others: Tensor | None) -> bool:
    """`has_kernels` for one call of `op`, after checking that the kernels can take its tensors."""
    device = first.device
    launches = first.is_cuda or has_kernels(device)
    if launches and under_torch_func():
        raise RuntimeError(f"kernelgraft's {op} cannot run under torch.func; use PyTorch's own ops there")
    for tensor in (first, *others):
        if tensor is None:
            continue
        if tensor.device != device:
            raise ValueError(f"{op}: the tensors must share a device, but got {device} and {tensor.device}")
        if tensor.dtype not in KERNEL_DTYPES and (launches or tensor.dtype != torch.float64):
            raise TypeError(f"{op}: expected float32, bfloat16 or float16, but got {tensor.dtype}")
    return launches


def autocast_dtype(tensor: Tensor, moved_to: torch.device | None = None) -> torch.dtype | None:
    """The dtype to which autocast would cast `tensor` for a matmul, or None if it would not."""
    kind = (moved_to or tensor.device).type
    if kind == "meta" or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    if autocast_dtype(tensor) is None:
        return contextlib.nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def has_float64(device: torch.device) -> bool:
    return device.type != "npu"


@torch.compiler.assume_constant_result
def allows_tf32(device: torch.device) -> bool:
    """Dynamo cannot trace the setting. It is read on any device, so that a test on a CPU shows that."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and device.type == "cuda"


def may_synchronize(tensor: Tensor) -> bool:
    """Whether the host may wait for the values of `tensor`."""
    if torch.compiler.is_compiling():
        return False
    kind = tensor.device.type
    return kind not in KERNEL_DEVICES or not getattr(torch, kind).is_current_stream_capturing()


def generator_of(device: torch.device) -> torch.Generator:
    """The one from which dropout draws there."""
    return (
        torch.default_generator
        if device.index is None
        else torch.get_device_module(device).default_generators[device.index]
    )


class Later:
    """Starts a copy to the host. `get` waits for that copy alone, and not for what was queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def get(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._copy


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and CUDA_IS_NVIDIA and not INTERPRETED


def cap_memory(gib: float) -> None:
    """Let PyTorch reserve only so much, as on a smaller card."""
    if not torch.cuda.is_available():
        raise RuntimeError("only the memory of a CUDA or ROCm device can be capped")
    total = torch.cuda.mem_get_info()[1] / 2**30
    if gib > total:
        raise RuntimeError(f"this GPU has {total:.1f} GiB, and so cannot imitate one with {gib:g}")
    torch.cuda.set_per_process_memory_fraction(gib / total)


def has_graph_pools() -> bool:
    return torch.version.cuda is None or torch.cuda.get_allocator_backend() == "native"


def has_fp8_matmul(device: torch.device) -> bool:
    return device.type == "cuda" and _measured(device).multiplies_fp8


def math_settings() -> tuple[object, ...]:
    """The switches of the whole process by which PyTorch picks its kernels."""
    cuda = torch.backends.cuda
    return (
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        torch.are_deterministic_algorithms_enabled(),
    )


def safe_attention_width(width: int) -> int:
    """`width`, or the next multiple of 128 where cuDNN's attention with a mask may give NaN gradients.

    It does for a query whose scores are all very low, as those of a padded query that sees no key are.
    See https://github.com/pytorch/pytorch/issues/196678.
    """
    return width + 64 if width % 128 == 64 else width


# One core's 16-bit multiply-adds in a clock, from NVIDIA's white papers. Others, as in RTX cards, make 512.
_TENSOR_CORE_WIDTH = {(8, 0): 1024, (9, 0): 2048, (10, 0): 4096, (10, 3): 4096}


@functools.cache
def matmul_speed(device: torch.device) -> float:
    """As a share of an H100's."""
    found = torch.cuda.get_device_properties(device)
    return (
        found.multi_processor_count * _TENSOR_CORE_WIDTH.get((found.major, found.minor), 512) / (132 * 2048)
    )


def is_current(device: torch.device) -> bool:
    return device.type not in KERNEL_DEVICES or device.index == getattr(torch, device.type).current_device()


def made_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return getattr(torch, device.type).device(device)


def matmul_into(out: Tensor, a: Tensor, b: Tensor, *, accumulate: bool = False) -> None:
    """`out = a @ b` or `out += a @ b`, where `out` may be float32 beside 16-bit operands."""
    beta = int(accumulate)
    if out.dtype == a.dtype:
        torch.addmm(out, a, b, beta=beta, out=out)
    elif out.is_cuda and (a.dtype != torch.bfloat16 or describe(out.device).widens_bf16):
        torch.addmm(out, a, b, beta=beta, out_dtype=out.dtype, out=out)
    else:
        torch.addmm(out, a.to(out.dtype), b.to(out.dtype), beta=beta, out=out)
