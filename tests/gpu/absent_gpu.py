"""Compiles JAX functions for a GPU on a machine that has none.

Mosaic keeps its kernels for the life of a process, whichever card they were for, and a compiler
that fails may abort the process. So a test compiles in a script that `run_compiler_script` starts,
with one process for each card.
"""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import pytest
from jax.experimental import topologies
from jax.extend.backend import get_compile_options
from jax.sharding import AbstractDevice, AbstractMesh
from jaxlib import xla_client

from jembed._core import _fault_log, _host_reports


class Card(NamedTuple):
    name: str
    major: int
    """Of its compute capability."""
    core_count: int
    shared_kib: int
    memory_gib: int


CARDS = {
    "A100": Card("NVIDIA A100-SXM4-80GB", 8, 108, 164, 79),
    "H100": Card("NVIDIA H100 80GB HBM3", 9, 132, 228, 79),
    "B200": Card("NVIDIA B200", 10, 148, 228, 178),
}
_KIB = 1024
_WITHOUT_A_LAUNCH = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "AllocateBuffer",
}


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
    loops: list[list[str]]
    """The same for the body of each "while" among those."""
    host_temporary_bytes: int
    host_aliased_bytes: int
    repeated: int
    """How many operations XLA does again to save memory."""


def _target(card: Card) -> str:
    """XLA's GpuTargetConfigProto, as text. The speeds only steer XLA's fusion."""
    limits = {
        "core_count": card.core_count,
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
        "shared_memory_per_block_optin": (card.shared_kib - 1) * _KIB,
        "shared_memory_per_core": card.shared_kib * _KIB,
        "l2_cache_size": 50 * _KIB**2,
        "device_memory_size": card.memory_gib * _KIB**3,
        "memory_bandwidth": 3_350 * 10**9,
    }
    features = "feature_extension: ACCELERATED_FEATURES" if card.major >= 9 else ""
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
          name: "{card.name}"
          cuda_compute_capability {{ major: {card.major} {features} }}
          driver_version: "13.0.0"
          runtime_version: "13.0.0"
          {" ".join(f"{name}: {value}" for name, value in limits.items())}
        }}
    """


@functools.cache
def devices(card: str = "H100", count: int = 1) -> list[Any]:
    target, topology = _target(CARDS[card]), f"1x1x{count}"
    options = {"platform": "cuda", "target_config": target, "topology": topology}
    return topologies.get_topology_desc(**options).devices


def without_a_mesh(device: Any = None) -> contextlib.AbstractContextManager:
    kind = device and AbstractDevice(device.device_kind, num_cores=None, platform="gpu")
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=kind))


def compile_for(
    function: Callable, *args: Any, card: str = "H100", donate_argnums: Any = ()
) -> Program:
    """Compiles `function` for pytrees of arrays or `ShapeDtypeStruct`s, allocating nothing."""
    sharding = jax.sharding.make_single_device_sharding(*devices(card))
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return compile_as_placed(function, *args, donate_argnums=donate_argnums)


def compile_as_placed(function: Callable, *args: Any, donate_argnums: Any = ()) -> Program:
    """For arguments whose shardings are over `devices`."""
    with mosaic_dumps() as folder:
        compiled = jax.jit(function, donate_argnums=donate_argnums).trace(*args).lower().compile()
        return _program(folder, compiled.memory_analysis(), compiled.as_text() or "")


def compile_with_host_memory(function: Callable, *args: Any, donate_argnums: Any = ()) -> Program:
    """An absent card has no pinned memory, so the arguments' shardings are the CPU's."""
    count = len(jax.tree.leaves(args)[0].sharding.device_set)
    cards = devices(count=count)
    with mosaic_dumps() as folder:
        with without_a_mesh(cards[0]):
            traced = jax.jit(function, donate_argnums=donate_argnums).trace(*args)
            module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
        options = get_compile_options(1, count)
        options.executable_build_options.use_spmd_partitioning = count > 1
        options.executable_build_options.use_shardy_partitioner = count > 1
        compiled = cards[0].client.compile(module, xla_client.DeviceList(tuple(cards)), options)
        hlo = compiled.hlo_modules()[0].to_string()
        return _program(folder, compiled.get_compiled_memory_stats(), hlo)


def _program(folder: Path, memory: Any, hlo: str) -> Program:
    bodies = re.findall(r" while\(.*body=(%[\w.-]+)", _computation(hlo, "ENTRY"))
    return Program(
        [_read_kernel(path) for path in sorted(folder.glob("*.ptx"))],
        memory.temp_size_in_bytes,
        memory.alias_size_in_bytes,
        _launches(hlo, "ENTRY"),
        [_launches(hlo, body) for body in bodies],
        memory.host_temp_size_in_bytes,
        memory.host_alias_size_in_bytes,
        len(re.findall(r"\.remat[\d.]* = ", hlo)),
    )


def _computation(hlo: str, name: str) -> str:
    return hlo[hlo.index(f"\n{name} ") :].split("\n}")[0]


def _launches(hlo: str, computation: str) -> list[str]:
    launches = []
    for line in _computation(hlo, computation).splitlines()[2:]:
        opcode = re.findall(r" = .*?[\]})] ([a-z-]+)\(", line)[0]
        if opcode == "custom-call":
            target = re.findall(r'custom_call_target="([^"]+)"', line)[0]
            opcode = re.findall(r"jembed_\w+", line)[0] if "mosaic" in target else target
        if opcode not in _WITHOUT_A_LAUNCH and not opcode.endswith("-done"):
            launches.append(opcode)
        if opcode == "conditional":  # Its first branch is that of the usual case.
            launches += _launches(
                hlo, re.findall(r"(?:false_computation=|tions={)(%[\w.-]+)", line)[0]
            )
    return launches


@contextlib.contextmanager
def as_if_present() -> Iterator[None]:
    """Compiles the checks of ids too, which a program for an absent device is otherwise without."""
    with (
        compilers(),
        mock.patch.object(_host_reports, "_is_for_this_process", return_value=True),
        mock.patch.object(_fault_log, "_open", return_value=_fault_log.FaultLog()),
    ):
        yield


def compilers() -> contextlib.AbstractContextManager:
    """Otherwise XLA looks for ptxas and libdevice in a system-wide toolkit."""
    try:
        toolkit = importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")
    except importlib.metadata.PackageNotFoundError:
        return contextlib.nullcontext()
    return mock.patch.dict(
        os.environ,
        PATH=f"{toolkit / 'bin'}{os.pathsep}{os.environ['PATH']}",
        XLA_FLAGS=f"--xla_gpu_cuda_data_dir={toolkit} {os.environ.get('XLA_FLAGS', '')}",
    )


@contextlib.contextmanager
def mosaic_dumps() -> Iterator[Path]:
    """Each dump complains that there is no disassembler, so only a failure's output is shown."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as complaints:
        stderr = os.dup(2)
        os.dup2(complaints.fileno(), 2)
        os.environ["MOSAIC_GPU_DUMP_TO"] = folder
        try:
            yield Path(folder)
            complaints.truncate(0)
        finally:
            del os.environ["MOSAIC_GPU_DUMP_TO"]
            os.dup2(stderr, 2)
            os.close(stderr)
            complaints.seek(0)
            os.write(2, complaints.read())


def _read_kernel(path: Path) -> Kernel:
    ptx, report = path.read_text(), path.with_suffix(".ptxas").read_text()

    def total(pattern: str) -> int:
        numbers = re.findall(pattern, report)
        assert numbers, f"no {pattern!r} in ptxas's report:\n{report}"
        return sum(map(int, numbers))

    return Kernel(
        name=re.findall(r"\.entry (\w+)", ptx)[0],
        ptx=ptx,
        registers=total(r"Used (\d+) registers"),
        spilled_bytes=total(r"(\d+) bytes spill"),
        stack_bytes=total(r"(\d+) bytes stack frame"),
    )


def report(programs: Mapping[str, Program]) -> None:
    """Hands a script's programs to `run_compiler_script`."""
    print(json.dumps({name: dataclasses.asdict(program) for name, program in programs.items()}))


def run_script(arguments: Sequence[str]) -> Any:
    """Runs Python with these arguments, and returns the JSON of its last line.

    Skips the test if nothing can be compiled here, or fails it if JEMBED_REQUIRE_CUBIN=1.
    """
    if missing := missing_requirement():
        give_up = pytest.fail if os.environ.get("JEMBED_REQUIRE_CUBIN") == "1" else pytest.skip
        give_up(f"compiling for a GPU needs {missing}")
    root = Path(__file__).parents[2]
    path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    # Beside a real card, XLA would mix that up with the absent one.
    own = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | own, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-8000:]
    return json.loads(result.stdout.splitlines()[-1])


def run_compiler_script(*arguments: str) -> dict[str, Program]:
    """`run_script`, for one that ends with `report`."""
    return {
        name: Program(**{**fields, "kernels": [Kernel(**kernel) for kernel in fields["kernels"]]})
        for name, fields in run_script(arguments).items()
    }


def missing_requirement() -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        return "jax 0.11.2 or later"
    for cuda in ("cuda13", "cuda12"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            importlib.metadata.version(f"jax-{cuda}-plugin")
            importlib.metadata.version(f"jax-{cuda}-pjrt")
            return None
    return "jax-cuda13-plugin and jax-cuda13-pjrt"
