"""Which precision this machine computes fastest in. Emulated bfloat16 is slower than float32."""

from pathlib import Path
from typing import Literal

Precision = Literal["float32", "bfloat16"]


def cpu_precision() -> Precision:
    """It needs no torch, so the driver can ask."""
    cpus = Path("/proc/cpuinfo")
    return "bfloat16" if cpus.exists() and "avx512_bf16" in cpus.read_text() else "float32"


def native_precision(gpu: bool) -> Precision:
    if not gpu:
        return cpu_precision()
    import torch

    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
