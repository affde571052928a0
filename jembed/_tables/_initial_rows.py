"""Draws some of the rows that an initializer would give a table, without making the others.

JAX's random bits follow from each element's position. So an initializer that works element by
element can be run on any rows and columns, and gives them the values that they have in the whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jembed._core import _jaxprs
from jembed._core._threefry import bits_of_rows, first_counters

_ELEMENTWISE = frozenset(
    """abs add and atan2 bitcast_convert_type cbrt ceil clamp convert_element_type copy cos div eq
    erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max
    min mul ne neg nextafter not or pow reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sqrt square stop_gradient sub tan tanh xor
    """.split()  # noqa: SIM905
)
_CALLS = ("jit", "closed_call", "custom_jvp_call")

DrawRows = Callable[..., Array]


class NotRowByRow(Exception):
    """The initializer needs the whole table; the message says why."""


def rowwise_initializer(
    initializer: Callable, key: Array, shape: tuple[int, int], dtype: Any
) -> DrawRows:
    """`draw(key, rows, columns=None)`, which is `initializer(key, shape, dtype)[rows][:, columns]`.

    `rows` are integers of any width. `draw` can be traced, and ignores all meshes. In place
    of `columns` it may take `kernels`, from `drawing_kernels`, which make it faster.

    Raises:
        NotRowByRow: if the initializer is not element-wise.
    """
    nowhere = jax.sharding.AbstractMesh((), ())
    with jax.sharding.use_abstract_mesh(nowhere):
        key_type = jax.ShapeDtypeStruct(key.shape, key.dtype)
        try:
            jaxpr = jax.make_jaxpr(lambda key: jnp.asarray(initializer(key, shape, dtype)))(
                key_type
            )
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            raise NotRowByRow("it does not draw with JAX") from None
        if jaxpr.out_avals[0].shape != shape:
            given = jaxpr.out_avals[0].shape
            raise ValueError(f"embedding_init gives the shape {given}, but the table is {shape}.")
        if any(np.ndim(const) > 1 or np.size(const) > shape[1] for const in jaxpr.consts):
            raise NotRowByRow("it holds an array")

        def draw(
            key: Array, rows: Array, columns: Array | None = None, kernels: Any = None
        ) -> Array:
            columns = lax.iota(np.int32, shape[1]) if columns is None else columns
            return _Cutout(shape, rows, columns, kernels).run(jaxpr, [key])[0].astype(dtype)

        jax.eval_shape(draw, key_type, jax.ShapeDtypeStruct((2,), np.int32))
    return draw


class _Cutout:
    """Evaluates a jaxpr with the chosen elements in place of each array of the table's shape."""

    def __init__(self, shape: tuple[int, int], rows: Array, columns: Array, kernels: Any) -> None:
        self.shape, self.rows, self.columns, self.kernels = shape, rows, columns, kernels
        self.cut_shape = rows.size, columns.size

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        return _jaxprs.evaluate(jaxpr, arguments, self._equation)

    def _equation(self, eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        shapes = [atom.aval.shape for atom in (*eqn.invars, *eqn.outvars)]  # type: ignore[attr-defined]
        if name in _CALLS:
            return self.run(params.get("jaxpr") or params["call_jaxpr"], inputs)
        if self.shape in shapes:
            if name == "random_bits":
                return [self._bits(inputs[0], params["bit_width"])]
            if name == "iota":
                index = (self.rows, self.columns)[params["dimension"]].astype(params["dtype"])
                return [lax.broadcast_in_dim(index, self.cut_shape, [params["dimension"]])]
            if name == "broadcast_in_dim" and shapes[-1] == self.shape:
                kept = params["broadcast_dimensions"]
                sizes = [shapes[0][kept.index(axis)] if axis in kept else 1 for axis in (0, 1)]
                if shapes[0] != self.shape:
                    inputs = [self._cut(jnp.reshape(inputs[0], sizes), tuple(sizes))]
                return [jnp.broadcast_to(inputs[0], self.cut_shape)]
            if name not in _ELEMENTWISE or shapes[-1] != self.shape:
                raise NotRowByRow(f"it uses {name} on the whole table")
            inputs = [
                value if shape in ((), self.shape) else self._cut(value, shape)
                for value, shape in zip(inputs, shapes, strict=False)
            ]
        elif any(np.prod(shape, dtype=float) > max(self.shape[1], 1024) for shape in shapes):
            raise NotRowByRow(f"it makes a large array with {name}")
        return _jaxprs.bind(eqn, inputs)

    def _cut(self, value: Any, shape: tuple[int, ...]) -> Array:
        """Of a small matrix that broadcasts against the table."""
        value = jnp.asarray(value)
        value = value if shape[0] == 1 else value[self.rows]
        return value if shape[1] == 1 else value[:, self.columns]

    def _bits(self, key: Array, bit_width: int) -> Array:
        is_by_position = jax.config.values["jax_threefry_partitionable"]
        if key.shape or jax.random.key_impl(key) != "threefry2x32" or not is_by_position:
            raise NotRowByRow("its random bits are not those of JAX's default generator")
        data, width = jax.random.key_data(key), self.shape[1]
        if self.kernels and bit_width <= 32:
            bits = self.kernels.random_bits(data, first_counters(width, self.rows), width)
            return bits.astype(f"uint{bit_width}")
        return bits_of_rows(data, bit_width, width, self.rows, self.columns)
