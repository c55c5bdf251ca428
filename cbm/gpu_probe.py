"""Finding out whether torch can really use a machine's GPUs. The caller need not import torch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from pydantic import BaseModel, TypeAdapter


class Gpu(BaseModel):
    """One kind of GPU, after an attempt to run a kernel on it."""

    name: str
    bytes: int = 0
    bfloat16: bool = False
    """Whether it computes in bfloat16 natively."""
    problem: str = ""
    """Why torch cannot use it, and the way out. It is empty if the kernel ran."""


_GPUS = TypeAdapter(list[Gpu])


def has_nvidia_driver() -> bool:
    return bool(shutil.which("nvidia-smi"))


def probe_gpus() -> list[Gpu]:
    """Each kind of GPU on this machine, as a process of its own finds it, which then frees them."""
    program = (
        f"import sys; sys.path.append({str(Path(__file__).absolute().parents[2])!r}); "
        f"import {__name__} as module; module.main()"
    )
    done = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, check=False)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        problem = f"torch crashed on it ({cause or done.returncode}). Check the driver"
        return [Gpu(name="GPU", problem=problem)]
    return _GPUS.validate_json(done.stdout.splitlines()[-1])


def find_gpus() -> list[Gpu]:
    """What `probe_gpus` gives, found in this process."""
    import torch

    from cbmtune.cbm.devices import cuda_device, is_gpu_busy

    if torch.backends.mps.is_available():
        return [Gpu(name="Apple GPU", problem="cbm-tune trains on CUDA and on CPUs only")]
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        problem = f"torch {torch.__version__} is built without CUDA. Install a CUDA build"
        return [Gpu(name="GPU", problem=problem)]
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        way_out = f"Install a driver for CUDA {torch.version.cuda}, or a torch built for yours"
        return [Gpu(name="GPU", problem=f"{_first_sentence(error)}. {way_out}")]
    found: dict[str, Gpu] = {}
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        if card.name in found:
            continue
        found[card.name] = Gpu(name=card.name, bytes=card.total_memory, bfloat16=card.major >= 8)
        try:
            cuda_device(index)
        except RuntimeError as error:
            if not is_gpu_busy(error):  # Ray will make the sweep wait until it is free.
                found[card.name].problem = (
                    f"{_first_sentence(error)}. The card is sm_{card.major}{card.minor}, and this "
                    f"torch is built for {', '.join(torch.cuda.get_arch_list())}. "
                    "Install a torch that is built for it"
                )
    return list(found.values())


def _first_sentence(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")


def main() -> None:
    print(_GPUS.dump_json(find_gpus()).decode(), flush=True)
    os._exit(0)  # Unloading torch takes most of a second.
