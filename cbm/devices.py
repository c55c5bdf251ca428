"""Choosing a device, and moving data to it without making the host wait."""

import re
from functools import cache

import numpy as np
import torch
from torch import Tensor

from cbmtune.cbm.evaluation.metrics import Array

CPU = torch.device("cpu")
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|ALLOC_FAILED|ALLOCATION_FAILED|STATUS_NOT_INITIALIZED"
)
"""How torch, the driver, cuBLAS and cuDNN say it. The last is from a library that cannot start."""


@cache
def default_device() -> torch.device:
    """The GPU, if there is one on which torch can run a kernel."""
    try:
        return cuda_device(torch.cuda.current_device())
    except (RuntimeError, AssertionError):
        return CPU


def cuda_device(index: int = 0) -> torch.device:
    """A GPU that has just run a convolution and a matrix product. Raises if it cannot."""
    device = torch.device("cuda", index)
    # TF32 keeps 10 bits, so with it `float32` would give other answers on a GPU than on a CPU.
    torch.backends.cudnn.allow_tf32 = False
    ones = torch.ones(2, 2, 2, 2, device=device)
    (torch.conv2d(ones, ones).flatten(1) @ ones[0, 0]).sum().item()
    return device


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    said = isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    return said or (error.__cause__ is not None and is_out_of_memory(error.__cause__))


def is_gpu_busy(error: BaseException) -> bool:
    """Whether other processes hold the GPU's memory, or hold it in exclusive-process mode."""
    return is_out_of_memory(error) or "busy or unavailable" in str(error)


def send(array: Array, device: torch.device) -> Tensor:
    """An array on the device."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def send_rows(rows: Array, index: Array, device: torch.device) -> Tensor:
    """`rows[index]` on the device.

    For a GPU they are read straight into pinned memory, and copied on a stream of their own. The
    host runs ahead of the GPU, so the copy overlaps the steps that are still queued.
    """
    if device.type != "cuda":
        return send(rows.take(index, 0), device)
    dtype = torch.from_numpy(np.empty(0, rows.dtype)).dtype
    pinned = torch.empty((len(index), *rows.shape[1:]), dtype=dtype, pin_memory=True)
    rows.take(index, 0, pinned.numpy(), "clip")  # The default mode would copy through a buffer.
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        sent = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    sent.record_stream(computing)
    return sent


def memory_limit(device: torch.device) -> float:
    """The bytes that this process may hold on a GPU."""
    total = torch.cuda.get_device_properties(device).total_memory
    return float(total * torch.cuda.get_per_process_memory_fraction(device.index or 0))


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
