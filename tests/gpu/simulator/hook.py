"""Makes jembed on a CPU compile its kernels for an H100, and run their PTX in the simulator."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax._src.pallas import mpmd
from jax.experimental.mosaic.gpu import core as mosaic
from jax.interpreters import mlir

from jembed import pallas_kernels
from jembed._core import _fault_log, _host_reports
from jembed._kernels import _implementations
from jembed._system import _cuda_memory
from tests.gpu import absent_gpu
from tests.gpu.simulator.decode import Fault
from tests.gpu.simulator.machine import Buffer, Counts, Kernel, garbage

_compiled: dict[str, Kernel] = {}


class Launch(NamedTuple):
    kernel: Kernel
    buffers: list[jax.ShapeDtypeStruct]
    """The inputs, the outputs and the fault log, in the order of the counts."""
    counts: Counts

    @property
    def num_warps(self) -> int:
        return self.kernel.num_blocks * self.kernel.num_threads // 32

    def __str__(self) -> str:
        (kernel, buffers, counts), warps = self, self.num_warps
        lines = [
            f"{kernel.name}: {warps:,} warps, {counts.warp_instructions:,} instructions of"
            f" {counts.thread_instructions / counts.warp_instructions:.1f} lanes,"
            f" {counts.round_trips / warps:.1f} round trips a warp"
            f" (at most {counts.most_round_trips})"
        ]
        for verb, traffic in (("load", counts.loads), ("store", counts.stores)):
            lines += [
                f"  {verb:5} {f'{buffer.dtype}{[*buffer.shape]}':22} {requests:9,} requests"
                f" {size:12,} bytes {sectors:10,} sectors, {size / sectors / 32:4.0%} used"
                for buffer, (requests, size, sectors) in zip(buffers, traffic, strict=True)
                if requests
            ]
        return "\n".join(lines)


@dataclasses.dataclass
class Simulator:
    seeds: Sequence[int] = (1,)
    """Each launch is repeated under these random schedules, and must give the same bits."""
    edit: Callable[[Kernel], Kernel] = lambda kernel: kernel
    """Changes a kernel before it runs."""
    lowered: list[Kernel] = dataclasses.field(default_factory=list)
    launches: list[Launch] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def as_the_gpu(self) -> Iterator[None]:
        """Makes "pallas" the default implementation. The others can still be asked for by name.

        Enter it before JAX's first computation, which fixes XLA's flags.
        """
        if missing := absent_gpu.missing_requirement():
            raise RuntimeError(f"simulating a GPU needs {missing}; docs/gpu.md has the commands.")
        # An implementation is the default on the first of its platforms.
        platforms = {"native": ("nowhere", "cpu"), "pallas": ("cpu", "cuda")}
        compiled = pallas_kernels.PallasKernels(interpret=False)
        with (
            absent_gpu.compilers(),
            mock.patch.dict(_implementations.PLATFORMS_OF, platforms),
            mock.patch.object(pallas_kernels, "kernels_for", return_value=compiled),
            mock.patch.object(_host_reports, "_may_write", return_value=True),
            mock.patch.object(_cuda_memory, "pin"),
            mock.patch.object(mpmd, "_mpmd_map_fallback_lowering", mpmd._mpmd_map_mgpu_lowering),
            mock.patch.object(mosaic, "_mosaic_gpu_lowering_rule", self._lower),
            # Its thread would take a record while a launch is being repeated.
            mock.patch.object(_fault_log.FaultLog, "keep_delivering"),
        ):
            yield

    def _lower(self, context: Any, *operands: Any, module: Any, **params: Any) -> Any:
        text = re.sub(r'dump_basename = "[^"]*"', "", str(module))  # Mosaic's cache ignores it too.
        if text not in _compiled:
            _compiled[text] = _compile(module, context.avals_in, params["out_types"])
        self.lowered.append(_compiled[text])
        aliases = {result: operand for operand, result in params["input_output_aliases"]}
        launch = functools.partial(self._launch, _compiled[text], context.avals_out, aliases)
        return mlir.emit_python_callback(
            context, launch, None, operands, context.avals_in, context.avals_out,
            has_side_effect=False, returns_token=False,
        )[0]  # fmt: skip

    def _launch(self, kernel: Kernel, types: Any, aliases: dict[int, int], *operands: Any) -> list:
        kernel, log = self.edit(kernel), _fault_log.for_gpus()
        assert log is not None

        def run(seed: int) -> tuple[list[np.ndarray], list[Buffer], Counts]:
            inputs = [
                Buffer(np.array(operand, order="C"), is_writable=i in aliases.values())
                for i, operand in enumerate(operands)
            ]
            results = [
                inputs[aliases[i]].array if i in aliases else garbage(each.shape, each.dtype)
                for i, each in enumerate(types)
            ]
            outputs = [Buffer(result, is_writable=True) for result in results]
            buffers = [*inputs, *outputs, Buffer(log._slots, True, is_pinned=True)]
            return results, buffers, kernel.run(buffers, seed)

        results, buffers, counts = run(0)
        for seed in self.seeds:
            if [a.tobytes() for a in run(seed)[0]] != [a.tobytes() for a in results]:
                raise Fault(f"the results of {kernel.name} depend on the schedule")
        shapes = [jax.ShapeDtypeStruct(each.array.shape, each.array.dtype) for each in buffers]
        self.launches.append(Launch(kernel, shapes, counts))
        return results


def _compile(module: Any, avals: Sequence[Any], out_types: Any) -> Kernel:
    def call(*operands: Any) -> Any:
        bind = mosaic.mosaic_gpu_p.bind
        return bind(*operands, module=module, out_types=tuple(out_types), inout_types=())

    sharding = jax.sharding.SingleDeviceSharding(absent_gpu.devices("H100")[0])
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding) for aval in avals]
    # This runs inside the lowering of another program, whose mesh a new thread does not have.
    with absent_gpu.mosaic_dumps() as folder, ThreadPoolExecutor(1) as thread:
        thread.submit(jax.enable_x64(True)(lambda: jax.jit(call).lower(*types).compile())).result()
        (ptx,), (log,) = folder.glob("*.ptx"), folder.glob("*.mlir-passes.log")
        return _as_launched(ptx.read_text(), log.read_text().rpartition("IR Dump")[2])


def _as_launched(ptx: str, host_code: str) -> Kernel:
    """Reads the grid and the order of the parameters from the code that would launch the kernel."""
    host_code = host_code.partition("llvm.return")[0]
    made_by = dict(re.findall(r"(%\w+) = llvm\.(.*)", host_code))

    def number(value: str) -> int:
        """A constant, or the index of the buffer whose address is loaded."""
        if value not in made_by:
            return 0
        if found := re.match(r"mlir.constant\((\d+)|getelementptr %\w+\[(\d+)\]", made_by[value]):
            return int(found[1] or found[2])
        return number(re.findall(r"^(?:load|trunc) (%\w+)", made_by[value])[0])

    params = {
        int(field[1]): number(value)
        for value, place in re.findall(r"llvm\.store (%\w+), (%\w+)", host_code)
        if (field := re.match(r"getelementptr %\w+\[0, (\d+)\]", made_by[place]))
    }
    (call,) = re.findall(
        r"llvm\.call @mosaic_gpu_(?:launch_kernel|build_kernel_spec)\((.*?)\)", host_code
    )
    sizes = [*map(number, call.split(", ")[1:11])]
    assert sizes[1:6] == [1, 1, 0, 0, 0] and sizes[7:] == [1, 1, 0], "one axis, no shared memory"
    (name,) = re.findall(r"\.entry (\w+)_mosaic_gpu_kernel", ptx)
    return Kernel(name, ptx, sizes[0], sizes[6], tuple(params[i] for i in range(len(params))))
