"""What this machine has."""

import importlib.util
import os
import platform
import subprocess
import sys
from pathlib import Path

from benchmarks.harness.contenders import ENTRIES


def find_device(asked: str | None) -> tuple[str, str]:
    """The platform and the hardware's name. JAX is asked in a process that then frees the GPU."""
    if asked != "cpu":
        program = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind)"
        output = subprocess.check_output([sys.executable, "-c", program], text=True)
        found, name = output.strip().splitlines()[-1].split(" ", 1)
        if found == "gpu":
            return found, name
        if asked == "gpu":
            sys.exit("JAX finds no GPU.")
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    names = [line.split(": ")[1] for line in info.splitlines() if line.startswith("model name")]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return "cpu", f"{cores} core{'s' * (cores != 1)} of {names[0] if names else platform.machine()}"


def is_installed(name: str, device: str) -> bool:
    missing = [
        package for package in ENTRIES[name].packages if not importlib.util.find_spec(package)
    ]
    if not missing and device == "gpu" and "torch" in ENTRIES[name].packages:
        program = "import sys, torch; sys.exit(not torch.cuda.is_available())"
        missing = ["a CUDA build of torch"] * subprocess.call([sys.executable, "-c", program])
    if missing:
        print(
            f'{name} is left out: it needs {missing[0]} (pip install ".[peers]")', file=sys.stderr
        )
    return not missing
