"""Picks the implementation. Nothing else asks what platform it is on."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, cast, get_args

import jax
import numpy as np
from jax import Array

from jembed import cpu_kernels
from jembed._core import _host_reports
from jembed._core._kernel_types import KERNEL_DTYPES, Codec, IdPolicy, Kernels, Reduction
from jembed._core._warnings import warn_slow
from jembed._kernels import _xla_kernels

Implementation = Literal["native", "pallas", "xla"]

PLATFORMS_OF: dict[Implementation, tuple[str, ...]] = {
    "native": ("cpu",),
    "pallas": ("cuda", "cpu"),  # On a CPU it is interpreted.
}
_SMALLEST_FOR_HUGE_PAGES = 8 << 20


def check_name(implementation: str | None) -> None:
    if implementation is not None and implementation not in get_args(Implementation):
        raise ValueError(
            f"implementation is {implementation!r}. Use 'native', 'pallas' or 'xla', or None for"
            " the fastest one on each device."
        )


def fastest_on(platform: str | None) -> Implementation:
    return next((name for name, runs_on in PLATFORMS_OF.items() if runs_on[0] == platform), "xla")


def fastest_usable(platform: str) -> Implementation:
    name = fastest_on(platform)
    return name if name != "xla" and _why_not(name, platform, ()) is None else "xla"


def platform_of(device: Any) -> str:
    """As lowering rules name it: JAX calls both NVIDIA's and AMD's devices "gpu"."""
    if device.platform != "gpu":
        return device.platform
    return (
        "cuda"
        if "nvidia" in device.device_kind.lower() or "cuda" in str(device).lower()
        else "rocm"
    )


def options_for_unchanged_arithmetic() -> dict[str, str] | None:
    """Compiler options under which jit rounds as the same operations do one by one."""
    return {"xla_disable_hlo_passes": "algsimp"} if jax.default_backend() == "cpu" else None


def drawing_kernels(asked: Implementation | None) -> Any:
    """The kernels that draw JAX's random bits faster than XLA does, if there are any."""
    is_native = asked in (None, "native") and fastest_usable(jax.default_backend()) == "native"
    return cpu_kernels if is_native else None


def scores_per_block() -> int:
    """How many scores to compute at a time: what stays in a CPU's cache, or keeps a GPU busy."""
    return 1 << 19 if jax.default_backend() == "cpu" else 1 << 23


def xla_copies_to_write(dtype: np.dtype) -> bool:
    """Before jax 0.11.2, XLA casts a whole bfloat16 array on a CPU to write any part of it."""
    is_old = jax.__version_info__ < (0, 11, 2)
    return is_old and dtype == jax.dtypes.bfloat16 and jax.default_backend() == "cpu"


def pick(
    asked: Implementation | None, platform: str | None, dtypes: Iterable[np.dtype], exporting: bool
) -> Kernels:
    """The kernels for one call. What was asked for by name is never replaced."""
    name = asked or ("xla" if exporting else fastest_on(platform))
    if name == "xla":
        return cast(Kernels, _xla_kernels)
    reason = _why_not(name, platform, dtypes)
    if reason is None:
        return _kernels(name, platform)
    if asked:
        raise ValueError(f"implementation={asked!r} cannot run: {reason}.")
    warn_slow(
        f"jembed runs on XLA, which is several times slower than its {name} kernels: {reason}."
        " Pass implementation='xla' to accept that silently."
    )
    return cast(Kernels, _xla_kernels)


def direct_lookup(
    array: Array,
    codec: Codec | None,
    policy: IdPolicy,
    reduction: Reduction | None,
    dtype: Any,
    asked: Implementation | None,
) -> cpu_kernels.DirectLookup | None:
    """The lookup that needs no `jit`, if the native kernels serve this array of rows."""
    dtypes = [np.dtype(dtype), *([] if codec else [array.dtype])]
    platform, *others = map(platform_of, array.devices())
    if others or asked not in (None, "native") or _why_not("native", platform, dtypes):
        return None
    width = codec.width if codec else array.shape[1]
    return cpu_kernels.DirectLookup(codec or array.dtype, width, policy, reduction, dtypes[0])


def _why_not(name: Implementation, platform: str | None, dtypes: Iterable[np.dtype]) -> str | None:
    if platform not in PLATFORMS_OF[name]:
        return f"it needs the {PLATFORMS_OF[name][0]} platform, not {platform or 'this one'}"
    for dtype in dtypes:
        if dtype not in KERNEL_DTYPES:
            return f"the kernels take float32, bfloat16 and float16, not {dtype}"
    if name == "native":
        return cpu_kernels.unavailable_reason()
    if platform == "cpu":
        return None
    from jembed import pallas_kernels

    try:
        gpu = jax.devices("cuda")[0]
    except RuntimeError:  # compiling ahead of time, for a card that is not here
        return pallas_kernels.unsupported_reason(None, None)
    return pallas_kernels.unsupported_reason(gpu.device_kind, gpu.compute_capability)


def _kernels(name: Implementation, platform: str | None) -> Any:
    if name == "native":
        return cpu_kernels
    from jembed import pallas_kernels  # Importing Mosaic GPU takes a while.

    return pallas_kernels.kernels_for(platform)


def _record_writer() -> Callable | None:
    return None if _why_not("pallas", "cuda", ()) else _kernels("pallas", "cuda").write_records


_host_reports.find_record_writer = _record_writer


def is_in_host_memory(array: Array) -> bool:
    on_cpu = all(device.platform == "cpu" for device in array.devices())
    return on_cpu or array.sharding.memory_kind == "pinned_host"


def prepare_for_random_access(array: Array) -> None:
    """Makes a long-lived array quicker to read and write at random, where that can be done."""
    if not isinstance(array, Array) or isinstance(array, jax.core.Tracer):
        return
    for shard in array.addressable_shards:
        if shard.device.platform == "cpu" and shard.data.nbytes >= _SMALLEST_FOR_HUGE_PAGES:
            cpu_kernels.move_to_huge_pages(shard.data)
