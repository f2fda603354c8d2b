"""Why Transformers' code runs in place of ours: a stable code, a sentence and a remedy."""

import enum

from torch import Tensor, nn

from ..kernels.runtime.device import KERNEL_DTYPES
from ..tracking.tensor import Tracked

_ASK_FOR_IT = "no setting helps; report the model type, with the output of `kernelgraft check`"


class Code(str, enum.Enum):
    """The kinds of fallback. Programs and tests may rely on their values, and not on a sentence's wording."""

    # What the user can change, where a fallback has nothing more exact to say.
    remedy: str

    def __new__(cls, value: str, remedy: str) -> "Code":
        code = str.__new__(cls, value)
        code._value_, code.remedy = value, remedy
        return code

    SWITCHED_OFF = "switched_off", "turn the switch on"
    NOT_PATCHED = "not_patched", "call apply_kernels again"
    PATCHED_LATE = "patched_late", "patch before accelerator.prepare"
    # The model
    MODULE = "module", _ASK_FOR_IT
    FORMULA = "formula", _ASK_FOR_IT
    SIZE = "size", "no setting helps at this size"
    DTYPE = "dtype", "train in bfloat16, float16 or float32, with one dtype or under autocast"
    WEIGHT_FORMAT = "weight_format", "use plain weights, or bitsandbytes' 4-bit ones"
    ADAPTER = "adapter", "use one plain LoRA adapter at a time"
    IMPLEMENTATION = "implementation", "use the default attn_implementation and experts_implementation"
    HEAD = "head", "keep the head a plain Linear, and train it through modules_to_save"
    LOSS = "loss", "call the model without labels, and compute the loss from its logits"
    # Other code around it
    HOOK = "hook", "remove the hook"
    REPLACED = "replaced", "undo the replacement, or patch again to have it probed"
    OTHER_KERNELS = "other_kernels", "turn the other package's kernels off"
    TRL_HEAD = "trl_head", "use the Trainer flag, and TRL's default settings for its head"
    COMPILED = "compiled", "turn torch.compile off"
    TRACED = "traced", "train outside the tracer or the mode"
    CHECKPOINTING = "checkpointing", "use Transformers' own gradient checkpointing, with no offloading"
    SHARDED = "sharded", "use DDP, if the model fits one GPU"
    OFFLOADED = "offloaded", "offload no weights, and give each decoder layer one GPU in a device_map"
    GRADIENT_ORDER = "gradient_order", "use DDP, if the optimizer's state fits one GPU"
    DATA_PARALLEL = "data_parallel", "launch with torchrun or accelerate, which use DDP"
    LIBRARY_VERSION = "library_version", "upgrade the library"
    # The call, and what the program does with its outputs
    ARGUMENT = "argument", "leave that argument or setting out"
    DROPOUT = "dropout", "set every dropout to zero, LoRA's too"
    MASK = "mask", "use a causal mask, given as one flag for each token"
    PADDING_SIDE = "padding_side", "pad on the right"
    PADDING_READ = "padding_read", "mask the padded positions before you sum, average or score the outputs"
    LOGITS_READ = "logits_read", "write the loss with cross_entropy, or with log_softmax and gather"
    TRACKED_OUTPUT = "tracked_output", "only unpad=False helps, which loses more"
    CACHE = "cache", "pass use_cache=False in training, and let generate use its default cache"
    RECORDED_OUTPUTS = "recorded_outputs", "do not ask for those outputs in training"
    # The device, and CUDA graphs
    HARDWARE = "hardware", "no setting helps on this device"
    ALLOCATOR = "allocator", "use PyTorch's default allocator"
    MEMORY = "memory", "use a smaller batch, or gradient checkpointing"
    HOST_MEMORY = "host_memory", "free some of the host's memory, or use a smaller batch"
    LARGE_BATCH = "large_batch", "nothing is lost"
    VARYING_SHAPES = "varying_shapes", "pad all batches to one length"
    BACK_OFF = "back_off", "change the model less often, or leave more memory free"
    SHORT_CALL = "short_call", "nothing is lost"
    HOST_SYNC = "host_sync", "leave the experts switch on, and experts_implementation at its default"
    CAPTURE_FAILED = "capture_failed", "report the message"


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

    def with_severity(self, severity: Severity) -> "Unsupported":
        return Unsupported(self.code, self.cause, severity, self.advice)

    def copy(self) -> "Unsupported":
        """A copy without the traceback, which would keep modules alive."""
        return self.with_severity(self.severity)


def quiet(code: Code, reason: str) -> Unsupported:
    """A fallback that ordinary set-ups meet, and that therefore does not warn."""
    return Unsupported(code, reason, Severity.QUIET)


def warning(code: Code, reason: str, advice: str = "") -> Unsupported:
    """A fallback that warns, and that is no error under `strict=True`."""
    return Unsupported(code, reason, Severity.WARNING, advice)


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
