"""The initial values of an offloaded table's rows, which follow from the seed and the key alone."""

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core.meta import AxisMetadata
from flax.nnx.variablelib import VariableMetadata
from jax import Array

from jembed._core._inputs import is_tracing
from jembed._core._kernel_types import MAX_ROWS
from jembed._core._threefry import fold_in, fusable
from jembed._core._warnings import LARGE_TABLE_BYTES, warn_slow
from jembed._kernels import _implementations
from jembed._kernels._implementations import Implementation
from jembed._tables._initial_rows import NotRowByRow, rowwise_initializer
from jembed._tables._initial_values import Part, make_array
from jembed._tables._placement import implementation_for
from jembed._tables._table import Table
from jembed.offload._padding import halves_of, padded


class InitialValues:
    """Those of a table with `num_embeddings` are the ones that it would have on a device.

    Attributes:
        seed: the random key's data. A table that was made under `eval_shape` has none.
    """

    def __init__(self, table: Table, key: Array, label: str) -> None:
        self._label, self._source = label, table.embedding_init
        self._shape = table.num_embeddings, table.features
        self._dtype = jax.dtypes.canonicalize_dtype(table.param_dtype)
        if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.wrap_key_data(key)
        self._key_kind = jax.random.key_impl(key)
        self._whole: tuple[Any, np.ndarray] | None = None
        self._draw = self._choose_draw(implementation_for(table.placement))
        self.seed: tuple[int, ...] | None = None
        if is_tracing(data := jax.random.key_data(key)):
            jax.debug.callback(self._take_seed, data)
        else:
            self._take_seed(data)

    def _take_seed(self, data: Any) -> None:
        self.seed = tuple(np.asarray(data).reshape(-1).tolist())

    def _choose_draw(self, implementation: Implementation | None) -> Callable | None:
        num_rows, width = self._shape
        if not callable(self._source):
            self._source = (
                self._source if hasattr(self._source, "shape") else np.array(self._source)
            )
            if tuple(self._source.shape) != self._shape:
                raise ValueError(
                    f"embedding_init has the shape {self._source.shape}, but {self._label} is"
                    f" {self._shape}."
                    + " A virtual table takes an initializer, and `write`."
                    * (num_rows is None)
                )
            return None
        try:
            # Tables of one kind share their compiled programs, if the initializer can be hashed.
            make = _shared_drawing if isinstance(self._source, Hashable) else _new_drawing
            return make(self._source, *self._shape, self._dtype, self._key_kind, implementation)
        except NotRowByRow as reason:
            problem = f"the embedding_init of {self._label} cannot be run row by row: {reason}"
            if num_rows is None:
                raise ValueError(f"{problem}. Use one of jax.nn.initializers.") from None
            if num_rows * width * self._dtype.itemsize >= LARGE_TABLE_BYTES:
                warn_slow(f"{problem}. So it is made whole; use an element-wise one, or a memmap.")
            return None

    @property
    def group(self) -> Hashable:
        """The same for virtual tables whose rows one program can draw."""
        return self._draw if self._shape[0] is None else self

    def _checked_seed(self) -> np.ndarray:
        if self.seed is None:
            jax.effects_barrier()
        if self.seed is None:
            raise ValueError(
                f"{self._label} was made in a trace that did not run here, so it has no seed."
                " Make it outside jit and eval_shape, or give it one with jembed.restore."
            )
        return np.array(self.seed, np.uint32)

    def rows(self, keys: np.ndarray) -> Any:
        """A row for each key, `padded`, and on a device if it was drawn there."""
        if not callable(self._source):
            return padded(np.asarray(self._source[keys]).astype(self._dtype))
        seed = self._checked_seed()
        if self._draw is not None:
            return self._draw(seed, halves_of(padded(keys)))
        if self._whole is None or self._whole[0] != self.seed:
            num_rows, width = self._shape
            assert num_rows is not None
            key = jax.random.wrap_key_data(jnp.asarray(seed), impl=self._key_kind)
            part = Part(num_rows, _unboxed(self._source), key)
            self._whole = self.seed, np.array(make_array([part], width, self._dtype, None))
        return padded(self._whole[1][keys])

    def sample(self, seed: Sequence[int] | None) -> list:
        """A few of the values under `seed`, which tell this `embedding_init` from another."""
        num_rows, own = self._shape[0], copy.copy(self)
        assert num_rows is not None
        own.seed = None if seed is None else tuple(seed)
        with jax.set_mesh(None):
            rows = own.rows(np.array([min(1, num_rows - 1), num_rows - 1]))
        self._whole = own._whole
        return np.asarray(rows)[:2, :8].astype(np.float64).tolist()


def are_alike(sample: list, other: list) -> bool:
    """Another kind of device may round initial values differently."""
    return np.allclose(sample, other, 0.02, 0, equal_nan=True)


def initial_rows(tables: Sequence[InitialValues], keys: Sequence[np.ndarray]) -> Any:
    """As `rows`, for the keys of each table of one `group`, one after the other."""
    if len(tables) == 1:
        return tables[0].rows(keys[0])
    pairs = [
        (table._checked_seed(), own) for table, own in zip(tables, keys, strict=True) if own.size
    ]
    seeds = padded(*(np.broadcast_to(seed, (own.size, seed.size)) for seed, own in pairs))
    assert tables[0]._draw is not None
    return tables[0]._draw(seeds, halves_of(padded(*keys)))


def _unboxed(initializer: Callable) -> Callable:
    def plain(*arguments: Any) -> Any:
        value = initializer(*arguments)
        if isinstance(value, VariableMetadata):
            return value.raw_value
        return jax.tree.leaves(value)[0] if isinstance(value, AxisMetadata) else value

    return plain


def _new_drawing(
    initializer: Callable,
    num_rows: int | None,
    width: int,
    dtype: np.dtype,
    key_kind: Any,
    implementation: Implementation | None,
) -> Callable:
    """`draw(seed, halves)`. A virtual table's may have a seed for each key."""
    initializer = _unboxed(initializer)
    key_type = jax.eval_shape(lambda: jax.random.key(0, impl=key_kind))
    if num_rows is None and key_kind != "threefry2x32":
        # Under vmap, the others draw all rows from the first key.
        raise NotRowByRow("its random bits are not those of JAX's default generator")
    try:
        of_whole = rowwise_initializer(initializer, key_type, (num_rows or 1, width), dtype)
    except NotRowByRow:
        if num_rows is not None:
            raise
        of_whole = None

    def one_row(seed: Array, halves: Array, kernels: Any) -> Array:
        key = jax.random.wrap_key_data(fold_in(fold_in(seed, halves[1]), halves[0]), impl=key_kind)
        if kernels and of_whole:
            return of_whole(key, np.zeros(1, np.int32), kernels=kernels)[0]
        row = jnp.asarray(initializer(fusable(key), (1, width), dtype))
        if row.shape != (1, width):
            raise ValueError(f"embedding_init gives the shape {row.shape}, not {(1, width)}.")
        return row[0].astype(dtype)

    if of_whole is None:
        try:
            two_words = jax.ShapeDtypeStruct((2,), np.uint32)
            jax.eval_shape(functools.partial(one_row, kernels=None), two_words, two_words)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            raise NotRowByRow("it does not draw with JAX") from None

    @jax.jit(compiler_options=_implementations.options_for_unchanged_arithmetic())
    def draw(seed: Array, halves: Array) -> Array:
        kernels = _implementations.drawing_kernels(implementation)
        if num_rows is None:
            return jax.vmap(one_row, (0 if seed.ndim > 1 else None, 0, None))(seed, halves, kernels)
        assert of_whole is not None
        if num_rows <= MAX_ROWS:
            rows = halves[:, 0].astype(np.int32)
        else:
            with jax.enable_x64(True):
                rows = jax.lax.bitcast_convert_type(halves, np.int64)
        return of_whole(jax.random.wrap_key_data(seed, impl=key_kind), rows, kernels=kernels)

    return draw


_shared_drawing = functools.lru_cache(maxsize=64)(_new_drawing)
