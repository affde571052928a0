"""Compiles JAX functions for an H100 on a machine that has none.

Call `compile_for_h100` only in a script that `run_compiler_script` has started: Mosaic caches
kernels for the life of a process, and a compiler that fails may abort it.
"""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import pytest
from jax.experimental import topologies
from jax.extend.backend import get_compile_options
from jax.sharding import AbstractDevice, AbstractMesh
from jaxlib import xla_client

from jembed._core import _host_reports, _mailbox

_NAME = "NVIDIA H100 80GB HBM3"
_KIB = 1024
_WITHOUT_A_LAUNCH = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "AllocateBuffer",
}
_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * _KIB,
    "shared_memory_per_block_optin": 227 * _KIB,
    "shared_memory_per_core": 228 * _KIB,
    "l2_cache_size": 50 * _KIB**2,
    "device_memory_size": 79 * _KIB**3,
    "memory_bandwidth": 3_350 * 10**9,
}
# XLA's GpuTargetConfigProto, as text.
_TARGET = f"""
platform_name: "CUDA"
device_description_str: "{_NAME}"
dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  name: "{_NAME}"
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  {" ".join(f"{name}: {value}" for name, value in _LIMITS.items())}
}}
"""


@dataclasses.dataclass
class Kernel:
    """One Mosaic kernel, as PTX and as ptxas reports its cubin."""

    name: str
    ptx: str
    registers: int
    spilled_bytes: int
    stack_bytes: int


@dataclasses.dataclass
class Program:
    """A compiled function. A kernel that the process has compiled before is not listed again."""

    kernels: list[Kernel]
    temporary_bytes: int
    aliased_bytes: int
    launches: list[str]
    """What XLA runs, in order: each one's opcode, or the name of its kernel or custom call."""
    host_temporary_bytes: int
    host_aliased_bytes: int


def h100s(count):
    options = {"platform": "cuda", "target_config": _TARGET, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc(**options).devices


def compile_for_h100(function, *args, donate_argnums=()):
    """Compiles `function` for pytrees of arrays or `ShapeDtypeStruct`s, allocating nothing."""
    (device,) = h100s(1)
    sharding = jax.sharding.make_single_device_sharding(device)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    gpu = AbstractDevice(device_kind=device.device_kind, num_cores=None, platform="gpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=gpu)):
        return compile_as_placed(function, *args, donate_argnums=donate_argnums)


def compile_as_placed(function, *args, donate_argnums=()):
    """For arguments whose shardings are over `h100s`."""
    with _mosaic_dumps() as folder:
        compiled = jax.jit(function, donate_argnums=donate_argnums).trace(*args).lower().compile()
        return _program(folder, compiled.memory_analysis(), compiled.as_text())


def compile_with_host_memory(function, *args, donate_argnums=()):
    """An absent card has no pinned memory, so the arguments' shardings are the CPU's."""
    (device,) = h100s(1)
    gpu = AbstractDevice(device_kind=device.device_kind, num_cores=None, platform="gpu")
    with _mosaic_dumps() as folder:
        with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=gpu)):
            traced = jax.jit(function, donate_argnums=donate_argnums).trace(*args)
            module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
        compiled = device.client.compile(
            module, xla_client.DeviceList((device,)), get_compile_options(1, 1)
        )
        hlo = compiled.hlo_modules()[0].to_string()
        return _program(folder, compiled.get_compiled_memory_stats(), hlo)


def _program(folder, memory, hlo):
    return Program(
        [_read_kernel(path) for path in sorted(folder.glob("*.ptx"))],
        memory.temp_size_in_bytes,
        memory.alias_size_in_bytes,
        _launches(hlo),
        memory.host_temp_size_in_bytes,
        memory.host_alias_size_in_bytes,
    )


def _launches(hlo):
    launches = []
    for line in hlo[hlo.index("\nENTRY ") :].split("\n}")[0].splitlines()[2:]:
        opcode = re.search(r" = .*?[\]})] ([a-z-]+)\(", line)[1]
        if opcode == "custom-call":
            target = re.search(r'custom_call_target="([^"]+)"', line)[1]
            opcode = re.search(r"jembed_\w+", line)[0] if "mosaic" in target else target
        if opcode not in _WITHOUT_A_LAUNCH:
            launches.append(opcode)
    return launches


@contextlib.contextmanager
def as_if_present():
    """Compiles the checks of ids too, which a program for an absent device is otherwise without."""
    with (
        mock.patch.object(_host_reports, "_is_for_this_process", return_value=True),
        mock.patch.object(_mailbox, "_open", return_value=_mailbox.Mailbox()),
    ):
        yield


@contextlib.contextmanager
def _mosaic_dumps():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MOSAIC_GPU_DUMP_TO"] = folder
        try:
            yield Path(folder)
        finally:
            del os.environ["MOSAIC_GPU_DUMP_TO"]


def _read_kernel(path):
    ptx, report = path.read_text(), path.with_suffix(".ptxas").read_text()

    def total(pattern):
        numbers = re.findall(pattern, report)
        assert numbers, f"no {pattern!r} in ptxas's report:\n{report}"
        return sum(map(int, numbers))

    return Kernel(
        name=re.search(r"\.entry (\w+)", ptx)[1],
        ptx=ptx,
        registers=total(r"Used (\d+) registers"),
        spilled_bytes=total(r"(\d+) bytes spill"),
        stack_bytes=total(r"(\d+) bytes stack frame"),
    )


def report(programs):
    """Hands a script's `{name: Program}` to `run_compiler_script`."""
    print(json.dumps({name: dataclasses.asdict(program) for name, program in programs.items()}))


def run_compiler_script(script, *args):
    """Runs a script that ends with `report`, and returns its programs.

    Skips the test if nothing can be compiled here, or fails it if JEMBED_REQUIRE_CUBIN=1.
    """
    if missing := _missing_requirement():
        give_up = pytest.fail if os.environ.get("JEMBED_REQUIRE_CUBIN") == "1" else pytest.skip
        give_up(f"compiling for the H100 needs {missing}")
    result = subprocess.run(
        [sys.executable, script, *args], env=_script_environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-8000:]
    return {
        name: Program(**{**fields, "kernels": [Kernel(**kernel) for kernel in fields["kernels"]]})
        for name, fields in json.loads(result.stdout.splitlines()[-1]).items()
    }


def _script_environment():
    # Beside a real card, XLA would mix that up with the absent one.
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}

    def prepend(name, value, separator=os.pathsep):
        environment[name] = separator.join(filter(None, [str(value), environment.get(name)]))

    prepend("PYTHONPATH", Path(__file__).parent)
    prepend("PYTHONPATH", Path(__file__).parents[2])
    # Otherwise XLA looks for ptxas and libdevice in a system-wide toolkit.
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        toolkit = importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")
        prepend("PATH", toolkit / "bin")
        prepend("XLA_FLAGS", f"--xla_gpu_cuda_data_dir={toolkit}", separator=" ")
    return environment


def _missing_requirement():
    if jax.__version_info__ < (0, 11, 2):
        return "jax 0.11.2 or later"
    for cuda in ("cuda13", "cuda12"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            importlib.metadata.version(f"jax-{cuda}-plugin")
            importlib.metadata.version(f"jax-{cuda}-pjrt")
            return None
    return "jax-cuda13-plugin and jax-cuda13-pjrt"
