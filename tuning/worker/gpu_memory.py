"""A trial's share of a GPU's memory. On any other device these do nothing."""

import gc

import torch

_CONTEXT_BYTES = 2**30
"""What the driver and the CUDA libraries hold for a process, outside torch's allocator."""


def limit(device: torch.device, share: float) -> None:
    """Ray's fractions limit nothing. With this, the trial that overruns is the one that fails."""
    if device.type == "cuda":
        context = _CONTEXT_BYTES / _total(device) if share < 1 else 0
        torch.cuda.set_per_process_memory_fraction(max(share - context, share / 2), device)
        torch.cuda.empty_cache()  # What an earlier task left would count as this one's.
        torch.cuda.reset_peak_memory_stats(device)


def peak(device: torch.device) -> float:
    """The most that the process has held since `limit`, as a fraction of the GPU."""
    if device.type != "cuda":
        return 0.0
    return (torch.cuda.max_memory_reserved(device) + _CONTEXT_BYTES) / _total(device)


def release(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


def require_alive(device: torch.device) -> None:
    """Raise if an error has destroyed the CUDA context, which only a new process gets back."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _total(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)
