"""These functions choose a device, and set torch's global state without disturbing the caller's."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch

from streamtta.errors import InputError

log = logging.getLogger(__name__)

_GENERATOR_LOCK = threading.RLock()  # Torch has one generator for the whole process.


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the named device. The default is a CUDA GPU if torch can use one, or else the CPU."""
    if name is None:
        if usable_gpus():
            return choose_device("cuda")
        if torch.cuda.device_count():
            _warn_of_unusable_gpu()
        return torch.device("cpu")
    device = parse_device(name)
    gpus = _gpu_count() if device.type == "cuda" else 0
    counts = {"cpu": 1, "cuda": gpus, "mps": int(torch.mps.is_available())}
    if (device.index or 0) >= counts.get(device.type, 0):
        raise InputError(f"torch finds no device {name!r} here; try --device cpu")
    if not gpus or len(usable := usable_gpus()) == gpus or device.index in usable:
        return device
    if usable and device.index is None:
        return torch.device("cuda", usable[0])
    raise InputError(
        f"torch {torch.__version__} has no code for the GPU {name!r} ({device_name(device)}); "
        "install a build of torch that supports it, or choose another --device"
    )


def parse_device(name: str | torch.device) -> torch.device:
    """Parse a device's name, without checking that this machine has the device."""
    try:
        return torch.device(name)
    except RuntimeError:
        raise InputError(f"unknown device {name!r}; choose cpu, cuda, cuda:N or mps") from None


def usable_gpus() -> list[int]:
    """Return the numbers of the CUDA GPUs for which this build of torch has code."""
    return [number for number in range(_gpu_count()) if _has_code_for(number)]


def _gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _has_code_for(gpu: int) -> bool:
    """Return whether this build of torch runs on a GPU.

    Machine code (`sm`) runs on later GPUs of the same generation, and PTX (`compute`) on any later
    GPU.
    """
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # ROCm has other names for its GPUs.
        return True
    major, minor = torch.cuda.get_device_capability(gpu)
    return any(
        int(version) <= 10 * major + minor and (kind == "compute" or int(version) // 10 == major)
        for kind, version in built
    )


def current_device(device: torch.device) -> AbstractContextManager[object]:
    """Make a GPU the current device, which CUDA streams, kernels and `.cuda()` use by default."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@cache
def _warn_of_unusable_gpu() -> None:
    log.warning(
        f"this machine has a GPU that torch {torch.__version__} cannot use, so the CPU does the "
        "work; check that this build of torch suits the GPU and its driver"
    )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_workers(device: torch.device) -> int:
    """Return how many processes load images. On the CPU, there is one for each torch thread."""
    return min(torch.get_num_threads() if device.type == "cpu" else usable_cores(), 8)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def reuse_freed_memory() -> None:
    """Keep glibc from returning a small model's activations to the system after every pass.

    Faulting those pages in again takes a third of a small model's step. glibc keeps twice the
    size of the largest block that has been freed, up to 64 MB, so this function allocates and frees
    one large block. The block is never written to, and therefore costs nothing.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    usual = torch.get_num_threads()
    torch.set_num_threads(count or usual)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Run with this seed and with torch's default modes, then restore those of the caller."""
    accelerators = [] if device.type == "cpu" else [device]
    kind = device.type if accelerators else "cuda"
    with (
        _GENERATOR_LOCK,
        current_device(device),
        torch.random.fork_rng(accelerators, device_type=kind),
        torch.inference_mode(False),
        torch.enable_grad(),
        # A caller's autocast caches the weights, and would still use them after an update.
        torch.autocast(device.type, enabled=False, cache_enabled=False),
        ExitStack() as undo,
    ):
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)  # `torch.manual_seed` would seed the other GPUs too.
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield


def compiling() -> AbstractContextManager[None]:
    """Let learners share torch.compile's graphs, which it keeps for the whole process.

    Each mode, batch size and set of trained weights needs a graph, so torch's limit of eight graphs
    is raised. Torch is also told to recompile when a layer gains a hook, such as a hook that adds a
    prompt. By default it would reuse the graph that lacks the hook.
    """
    from torch._dynamo import config  # It is slow to import.

    limit = max(config.recompile_limit, config.accumulated_recompile_limit)
    return config.patch(recompile_limit=limit, skip_nnmodule_hook_guards=False)


@contextmanager
def arithmetic(device: torch.device, precision: str, deterministic: bool) -> Iterator[None]:
    """Set torch's global flags for TF32 and deterministic algorithms, and later restore them."""
    backends: Any = torch.backends
    cudnn, tf32 = backends.cudnn, device.type == "cuda" and precision != "fp32"
    with ExitStack() as undo:
        # Torch has two generations of flags for TF32, and raises if they disagree. Setting the old
        # flags sets the new ones too, so this code sets the old ones and restores both.
        for owner in backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn:
            undo.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        # cuDNN's benchmark picks algorithms by timing them, and does so for every new batch size.
        flags = {"allow_tf32": tf32, "benchmark": False} if device.type == "cuda" else {}
        for name, value in flags.items():
            with suppress(RuntimeError):
                undo.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        if flags and not tf32:  # These would otherwise inherit a setting of the caller's.
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        with _deterministic_algorithms() if deterministic else nullcontext():
            yield


@contextmanager
def _deterministic_algorithms() -> Iterator[None]:
    """Allow only deterministic algorithms. Raise `InputError` for an operation that has none."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        operation, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise InputError(
            f"torch has no deterministic algorithm for {operation} on this device; use another "
            "--device, or set `deterministic: false`"
        ) from None
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
