"""Select the device and the floating-point precision, and check memory requirements."""

from __future__ import annotations

__lazy_modules__ = ["joblib", "torch"]

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any

import joblib
import psutil
import torch

from ood.errors import UserError

LIBRARIES = ("torch", "numpy", "pandas", "scikit-learn", "timm")
BYTES_PER_WORKER = 2**31  # the memory that the default number of workers allows for each


def select_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device called `name`. `auto` selects CUDA if it is available, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UserError("PyTorch finds no CUDA device on this machine. Use the device 'cpu' or 'auto'.")
    return device


def get_training_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, and otherwise float32: emulation is many times slower."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def mixed_precision(device: torch.device) -> torch.autocast:
    """Return the autocast context for training. Scores are computed outside it, in float32 or float64."""
    return torch.autocast(device.type, torch.bfloat16, enabled=get_training_dtype(device) == torch.bfloat16)


def is_cpu_without_autocast(x: torch.Tensor) -> bool:
    """Return whether a CPU computes on `x` in its own dtype, where a fast convolution algorithm beats PyTorch's."""
    return x.is_cpu and not torch.is_autocast_enabled("cpu")


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Compute in IEEE float32, then restore the caller's `fp32_precision` settings.

    By default cuDNN convolves in TF32, whose 10-bit mantissa would round away a small perturbation.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    operations = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    with ExitStack() as stack, torch.autocast(device.type, enabled=False):
        # Parents first: a setting that inherits its value is then never assigned, and keeps inheriting.
        for setting in (backends, cudnn, *operations):
            if setting.fp32_precision != "ieee":
                stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield


def is_float32_exact() -> bool:
    """Return False if the caller has enabled TF32 or bfloat16 products, whose error has no known bound."""
    backends: Any = torch.backends
    settings = backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv
    return all(setting.fp32_precision in ("none", "ieee") for setting in settings)


def get_precision_settings(device: torch.device) -> list[str]:
    """Return the autocast and `fp32_precision` settings that are in effect on `device`."""
    backends: Any = torch.backends
    if device.type == "cuda":
        settings = backends.cuda.matmul, backends.cudnn.conv
    else:
        settings = backends.mkldnn.matmul, backends.mkldnn.conv
    autocast_dtype = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return [str(autocast_dtype), *(setting.fp32_precision for setting in settings)]


def get_provenance(device: torch.device) -> dict[str, str]:
    """Return the hardware, precision and library versions that a result on `device` depends on."""
    return {
        "hardware": describe_hardware(device),
        "precision": str(get_training_dtype(device)).removeprefix("torch."),
        "versions": " ".join(f"{library}={version(library)}" for library in LIBRARIES),
    }


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities()["cpu_name"].strip()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {os.cpu_count()} cores"


def reuse_freed_memory() -> None:
    """Stop glibc from unmapping each step's freed tensors, which causes page faults in the next step.

    glibc keeps freed blocks up to the size of the largest it has seen freed, to a limit of 32 MiB
    (see M_MMAP_THRESHOLD in `man mallopt`). So free one block of nearly that size.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


@cache
def read_cgroup_memory_limits(root: Path = Path("/")) -> tuple[int, ...]:
    """Return the memory limits, in bytes, of this process's control group and of its ancestors."""
    membership_file = root / "proc/self/cgroup"
    limits = []
    for line in membership_file.read_text().splitlines() if membership_file.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file_name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):  # cgroup v1
            mount, file_name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group_path = PurePosixPath(group.lstrip("/"))
        for directory in (group_path, *group_path.parents):
            # A container mounts only its own subtree, and a group without a limit contains "max".
            with suppress(OSError, ValueError):
                limits.append(int((mount / directory / file_name).read_text()))
    return tuple(limits)


def get_total_memory(device: str = "cpu") -> int:
    """Return the memory of `device` in bytes. For the CPU, a container's or a batch job's limit applies."""
    if device == "cpu":
        return min([psutil.virtual_memory().total, *read_cgroup_memory_limits()])
    return torch.cuda.get_device_properties(device).total_memory


def count_workers() -> int:
    """Return how many single-threaded processes this machine's cores and memory can run at once."""
    return max(1, min(joblib.cpu_count(), get_total_memory() // BYTES_PER_WORKER))


def check_memory(required_bytes: float, description: str, advice: str, device: str = "cpu") -> None:
    """Raise `UserError` if `required_bytes` exceeds the memory of `device`. Swap is not counted."""
    if required_bytes > (total_bytes := get_total_memory(device)):
        device_name = "this machine" if device == "cpu" else "the GPU"
        raise UserError(
            f"{description} would need at least {required_bytes / 1e9:,.1f} GB of memory, "
            f"but {device_name} has {total_bytes / 1e9:,.1f}. {advice}"
        )
