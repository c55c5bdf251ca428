"""Which precision this machine computes fastest in, found without importing torch."""

import shutil
import subprocess
from pathlib import Path
from typing import Literal

Precision = Literal["float32", "bfloat16"]


def native_precision(gpu: bool) -> Precision:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if gpu and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, check=False)
        native = answer.returncode == 0 and all(float(c) >= 8 for c in answer.stdout.split())
    else:
        cpus = Path("/proc/cpuinfo")
        native = cpus.exists() and "avx512_bf16" in cpus.read_text()
    return "bfloat16" if native else "float32"
