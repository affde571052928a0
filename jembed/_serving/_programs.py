"""Compiles an export's program for one size of request, and one size of its tables."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jembed._core._deferred import OPERATIONS
from jembed._serving import _linking
from jembed._serving._operations import Run, read_call
from jembed._serving._request_sizes import Requests, Sizes


def type_of(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)


def _run(name: str, arguments: dict[str, Any]) -> Any:
    return OPERATIONS[name](**arguments)


def traced(
    module: bytes, requests: Requests, padded: Sizes, run: Run | None = None, is_quiet: bool = False
) -> Callable[..., list[Array]]:
    """A function of a request's words and of the model's arrays."""

    def fill(text: str, operands: Sequence[Array]) -> list[Array]:
        return jax.tree.leaves((run or _run)(*read_call(text, operands, is_quiet)))

    def serve(words: Array, *arrays: Array) -> list[Array]:
        inputs = requests.unpack(words, padded)
        return _linking.call(module, [*arrays, *inputs], requests.result_types(padded), fill)

    return serve


def compiled(
    module: bytes, requests: Requests, padded: Sizes, types: Sequence[Any], device: Any, **how: Any
) -> Callable[..., list[Array]]:
    """It is `jit`'s own function, since a `Compiled` that has a callback is slow to call."""
    sharding = jax.sharding.make_single_device_sharding(device)
    function = jax.jit(traced(module, requests, padded, **how), out_shardings=sharding)
    function.lower(requests.words_type(padded, None), *types).compile()
    return function
