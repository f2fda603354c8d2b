"""Why Transformers' code runs in place of ours: a stable code, a sentence and a remedy."""

import enum

from torch import Tensor, nn

from ..kernels.runtime.device import KERNEL_DTYPES
from ..tracking.tensor import Tracked


class Code(str, enum.Enum):
    """The kinds of fallback. Programs and tests may rely on these, and not on a sentence's wording."""

    SWITCHED_OFF = "switched_off"
    NOT_PATCHED = "not_patched"
    PATCHED_LATE = "patched_late"
    # The model
    MODULE = "module"
    FORMULA = "formula"
    SIZE = "size"
    DTYPE = "dtype"
    WEIGHT_FORMAT = "weight_format"
    ADAPTER = "adapter"
    IMPLEMENTATION = "implementation"
    HEAD = "head"
    LOSS = "loss"
    # Other code around it
    HOOK = "hook"
    REPLACED = "replaced"
    OTHER_KERNELS = "other_kernels"
    TRL_HEAD = "trl_head"
    COMPILED = "compiled"
    TRACED = "traced"
    CHECKPOINTING = "checkpointing"
    SHARDED = "sharded"
    OFFLOADED = "offloaded"
    GRADIENT_ORDER = "gradient_order"
    DATA_PARALLEL = "data_parallel"
    LIBRARY_VERSION = "library_version"
    # The call, and what the program does with its outputs
    ARGUMENT = "argument"
    DROPOUT = "dropout"
    MASK = "mask"
    PADDING_SIDE = "padding_side"
    PADDING_READ = "padding_read"
    LOGITS_READ = "logits_read"
    TRACKED_OUTPUT = "tracked_output"
    CACHE = "cache"
    RECORDED_OUTPUTS = "recorded_outputs"
    # The device, and CUDA graphs
    HARDWARE = "hardware"
    ALLOCATOR = "allocator"
    MEMORY = "memory"
    HOST_MEMORY = "host_memory"
    LARGE_BATCH = "large_batch"
    VARYING_SHAPES = "varying_shapes"
    BACK_OFF = "back_off"
    SHORT_CALL = "short_call"
    HOST_SYNC = "host_sync"
    CAPTURE_FAILED = "capture_failed"


_ASK_FOR_IT = "no setting helps; report the model type, with the output of `kernelgraft check`"
# What the user can change, where a fallback has nothing more exact to say.
REMEDIES = {
    Code.SWITCHED_OFF: "turn the switch on",
    Code.NOT_PATCHED: "call apply_kernels again",
    Code.PATCHED_LATE: "patch before accelerator.prepare",
    Code.MODULE: _ASK_FOR_IT,
    Code.FORMULA: _ASK_FOR_IT,
    Code.SIZE: "no setting helps at this size",
    Code.DTYPE: "train in bfloat16, float16 or float32, with one dtype or under autocast",
    Code.WEIGHT_FORMAT: "use plain weights, or bitsandbytes' 4-bit ones",
    Code.ADAPTER: "use one plain LoRA adapter at a time",
    Code.IMPLEMENTATION: "leave attn_implementation and experts_implementation at their defaults",
    Code.HEAD: "keep the head a plain Linear, and train it through modules_to_save",
    Code.LOSS: "call the model without labels, and compute the loss from its logits",
    Code.HOOK: "remove the hook",
    Code.REPLACED: "undo the replacement, or patch again to have it probed",
    Code.OTHER_KERNELS: "turn the other package's kernels off",
    Code.TRL_HEAD: "use the Trainer flag, and TRL's default settings for its head",
    Code.COMPILED: "turn torch.compile off",
    Code.TRACED: "train outside the tracer or the mode",
    Code.CHECKPOINTING: "use Transformers' own gradient checkpointing, with no offloading",
    Code.SHARDED: "use DDP, if the model fits one GPU",
    Code.OFFLOADED: "give each decoder layer one GPU in the device_map, and offload none",
    Code.GRADIENT_ORDER: "use DDP, if the optimizer's state fits one GPU",
    Code.DATA_PARALLEL: "launch with torchrun or accelerate, which use DDP",
    Code.LIBRARY_VERSION: "upgrade the library",
    Code.ARGUMENT: "leave that argument or setting out",
    Code.DROPOUT: "set every dropout to zero, LoRA's too",
    Code.MASK: "use a causal mask, given as one flag for each token",
    Code.PADDING_SIDE: "pad on the right",
    Code.PADDING_READ: "mask the padded positions before you sum, average or score the outputs",
    Code.LOGITS_READ: "write the loss with cross_entropy, or with log_softmax and gather",
    Code.TRACKED_OUTPUT: "only unpad=False helps, which loses more",
    Code.CACHE: "pass use_cache=False in training, and let generate use its default cache",
    Code.RECORDED_OUTPUTS: "do not ask for those outputs in training",
    Code.HARDWARE: "no setting helps on this device",
    Code.ALLOCATOR: "use PyTorch's default allocator",
    Code.MEMORY: "use a smaller batch, or gradient checkpointing",
    Code.HOST_MEMORY: "free some of the host's memory, or use a smaller batch",
    Code.LARGE_BATCH: "nothing is lost",
    Code.VARYING_SHAPES: "pad all batches to one length",
    Code.BACK_OFF: "evaluate or change the model less often",
    Code.SHORT_CALL: "nothing is lost",
    Code.HOST_SYNC: "leave the experts switch on, and experts_implementation at its default",
    Code.CAPTURE_FAILED: "report the message",
}


class Severity(enum.Enum):
    """How the user hears of a fallback, at most. The report has them all."""

    # Ordinary set-ups cause it.
    QUIET = enum.auto()
    WARNING = enum.auto()
    # A warning, and under `strict=True` an error if the kernel is required.
    ERROR = enum.auto()


class Unsupported(Exception):
    """Transformers' code must run in place of ours."""

    def __init__(self, code: Code, cause: str, severity: Severity = Severity.ERROR, advice: str = "") -> None:
        """`advice` tells how to be rid of the warning, and so is left unsaid without one."""
        # Dynamo cannot trace `super().__init__` here, and an exception has its `args` without it.
        self.code, self.cause, self.severity, self.advice = code, cause, severity, advice
        self.reason = f"{cause}; {advice}" if advice and severity is not Severity.QUIET else cause

    def __str__(self) -> str:
        return self.reason

    @property
    def remedy(self) -> str:
        return REMEDIES[self.code]

    def with_severity(self, severity: Severity) -> "Unsupported":
        return Unsupported(self.code, self.cause, severity, self.advice)

    def copy(self) -> "Unsupported":
        """A copy without the traceback, which would keep modules alive."""
        return self.with_severity(self.severity)


def quiet(code: Code, reason: str) -> Unsupported:
    """A fallback that ordinary set-ups meet, and that therefore does not warn."""
    return Unsupported(code, reason, Severity.QUIET)


def unsupported_tensor(*tensors: Tensor | None) -> Unsupported | None:
    """Why the kernels cannot take these tensors, if they cannot."""
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
            if isinstance(tensor, Tracked):
                # Only PyTorch's own ops can be followed.
                return quiet(Code.TRACKED_OUTPUT, "it runs after the decoder, whose outputs are tracked")
            return Unsupported(Code.ARGUMENT, f"it was given a {type(tensor).__name__}")
        if tensor.dtype not in KERNEL_DTYPES:
            return Unsupported(Code.DTYPE, f"it was given {tensor.dtype}")
    return None
