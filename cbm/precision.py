"""Which precision this machine computes fastest in, found without importing torch."""

import shutil
import subprocess
from pathlib import Path
from typing import Literal

Precision = Literal["float32", "bfloat16"]


def _compute_capabilities() -> list[float]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if answer.returncode else list(map(float, answer.stdout.split()))


def has_gpu() -> bool:
    return bool(_compute_capabilities())


def native_precision(gpu: bool) -> Precision:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if gpu and (capabilities := _compute_capabilities()):
        native = min(capabilities) >= 8
    else:
        cpus = Path("/proc/cpuinfo")
        native = cpus.exists() and "avx512_bf16" in cpus.read_text()
    return "bfloat16" if native else "float32"
