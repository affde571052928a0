"""A table whose rows are stored as 8-bit or 4-bit codes."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jembed._core import _codecs
from jembed._core._kernel_types import Codec
from jembed._core._values import TableValue, value_of
from jembed._kernels import _implementations

_ARRAY_ATTRIBUTES = frozenset({
    "T", "mT", "argmax", "argmin", "astype", "clip", "dot", "flatten", "max", "mean", "min",
    "ravel", "reshape", "round", "squeeze", "std", "sum", "swapaxes", "take", "tolist",
    "transpose", "var",
})  # fmt: skip


def _decoding(operator: str) -> Callable[..., Array]:
    def method(self: "QuantizedTable", *others: Any) -> Array:
        return getattr(self.dequantize(), operator)(*others)

    return method


@jax.tree_util.register_pytree_with_keys_class
class QuantizedTable:
    """A table of 8-bit or 4-bit codes with their scales, as a pytree.

    `jembed.quantize` makes one. `embedding` and `embedding_bag` take it in place of a float32
    table, and decode only the rows that they read. It cannot be trained or assigned to.

    Anywhere else it acts as the array of its decoded rows, as in `x @ table.T`, and is decoded
    whole for that. `table[ids]` decodes only those rows, while `table[...]` and a slice of the rows
    stay quantized.

    Args:
        packed: A uint8 array of shape `[rows, bytes]`, as PyTorch's `embedding_bag_byte_prepack` or
            `embedding_bag_4bit_prepack` makes it. It is kept as an attribute, and is the pytree's
            only leaf.
        bits: The size of a code: 8 or 4.
        features: The width of a row. It is only needed for an odd number of 4-bit codes, and for
            float codes.
        is_float: Whether the codes are `float8_e4m3fn`. They are followed by an E8M0 scale for each
            32 of them, and by zeros up to a multiple of four such bytes.

    Raises:
        ValueError: If `packed` is not a uint8 matrix, or does not fit `bits` and `features`.

    Examples:
        >>> import jembed, numpy as np
        >>> codes = np.array([[0, 4]], np.uint8)
        >>> scale_and_bias = np.array([[0.5, 1.0]], np.float32).view(np.uint8)
        >>> table = jembed.QuantizedTable(np.hstack([codes, scale_and_bias]), bits=8)
        >>> jembed.embedding(table, [0]).tolist()
        [[1.0, 3.0]]
    """

    __slots__ = ("_codec", "packed")

    packed: Array
    _codec: Codec
    """Where columns are sharded, that of one device's part of a row."""

    def __init__(
        self, packed: ArrayLike, bits: int, features: int | None = None, *, is_float: bool = False
    ) -> None:
        array = _as_byte_matrix(packed)
        if features is None and is_float:
            raise ValueError("the size of float8 rows does not tell their width. Pass features.")
        if features is None:
            features = (array.shape[1] - 2 * Codec(bits, 1).scale_dtype.itemsize) * 8 // bits
        self._codec = Codec(bits, features, bool(is_float))
        self._codec.check(array)
        self.packed = jnp.asarray(array)
        _implementations.prepare_for_random_access(self.packed)

    @classmethod
    def from_fbgemm(cls, packed: ArrayLike, bits: int, features: int) -> Self:
        """Converts FBGEMM's inference rows to a `QuantizedTable`.

        Args:
            packed: A uint8 array of shape `[rows, bytes]`. Each row has a float16 scale and bias,
                then the codes, and then any padding.
            bits: The size of a code: 8 or 4.
            features: The width of a row.

        Returns:
            A `QuantizedTable` with the same values.

        Raises:
            ValueError: If `packed` is not a uint8 matrix, or does not fit `bits` and `features`.

        Examples:
            >>> import jembed, numpy as np
            >>> scale_and_bias = np.array([[0.5, 1.0]], np.float16).view(np.uint8)
            >>> packed = np.hstack([scale_and_bias, np.array([[0, 4]], np.uint8)])
            >>> table = jembed.QuantizedTable.from_fbgemm(packed, bits=8, features=2)
            >>> jembed.embedding(table, [0]).tolist()
            [[1.0, 3.0]]
        """
        rows = np.asarray(_as_byte_matrix(packed))
        return cls(_codecs.from_fbgemm(rows, Codec(bits, features)), bits, features)

    @property
    def bits(self) -> int:
        """The size of a code: 8 or 4.

        Examples:
            >>> import jembed, numpy as np
            >>> jembed.quantize(np.ones((3, 2)), "int8").bits
            8
        """
        return self._codec.bits

    @property
    def precision(self) -> str:
        """What `quantize` calls these rows: "float8", "int8" or "int4".

        Examples:
            >>> import jembed, numpy as np
            >>> jembed.quantize(np.ones((3, 2)), "float8").precision
            'float8'
        """
        return self._codec.precision

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the decoded table.

        Examples:
            >>> import jembed, numpy as np
            >>> jembed.quantize(np.ones((3, 2)), "int8").shape
            (3, 2)
        """
        return (*self.packed.shape[:-1], self._num_parts * self._codec.width)

    @property
    def ndim(self) -> int:
        """The number of axes of the decoded table.

        Examples:
            >>> import jembed, numpy as np
            >>> jembed.quantize(np.ones((3, 2)), "int8").ndim
            2
        """
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the decoded table, which is float32.

        Examples:
            >>> import jembed, numpy as np
            >>> jembed.quantize(np.ones((3, 2)), "int8").dtype
            dtype('float32')
        """
        return np.dtype(np.float32)

    @property
    def size(self) -> int:
        """The number of elements in the decoded table.

        Examples:
            >>> import jembed, numpy as np
            >>> jembed.quantize(np.ones((3, 2)), "int8").size
            6
        """
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes that the codes, the scales and the biases take.

        Examples:
            >>> import jembed, numpy as np
            >>> jembed.quantize(np.ones((3, 2)), "int8").nbytes  # 3 * (2 + 4 + 4)
            30
        """
        return self.packed.size

    @property
    def sharding(self) -> Any:
        """The sharding of `packed`.

        `nnx.eval_shape` needs it, and would put a plain array in place of a value without one.

        Examples:
            >>> import jembed, numpy as np
            >>> jembed.quantize(np.ones((3, 2)), "int8").sharding.is_fully_replicated
            True
        """
        anywhere = NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec())
        return getattr(self.packed, "sharding", None) or anywhere

    def dequantize(self) -> Array:
        """Decodes all the rows.

        Returns:
            A float32 array of shape `[rows, features]`.

        Examples:
            >>> import jembed, numpy as np
            >>> table = jembed.quantize(np.array([[0.0, 255.0], [1.0, 1.0], [2.0, 2.0]]))
            >>> table.dequantize().tolist()
            [[0.0, 255.0], [1.0, 1.0], [2.0, 2.0]]
        """
        parts = self.packed.reshape(*self.shape[:-1], self._num_parts, self._codec.row_bytes)
        return _codecs.decode(parts, self._codec).reshape(self.shape)

    @property
    def _num_parts(self) -> int:
        return self.packed.shape[-1] // self._codec.row_bytes

    def _with(self, packed: Any) -> Self:
        return self.tree_unflatten(self._codec, [packed])

    def __getitem__(self, index: Any) -> Any:
        """`[...]` and a slice of the rows stay quantized. Any other index gives floats."""
        if index is Ellipsis:
            return self
        if isinstance(index, slice):
            return self._with(self.packed[index])
        if type(index) is int or jnp.issubdtype(getattr(index, "dtype", bool), jnp.integer):
            return self._with(self.packed[index]).dequantize()
        return self.dequantize()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("a quantized table cannot be assigned to. Use its module's write.")

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return iter(self.dequantize())

    def __getattr__(self, name: str) -> Any:
        if name in _ARRAY_ATTRIBUTES:
            return getattr(self.dequantize(), name)
        raise AttributeError(
            f"a QuantizedTable has no attribute {name!r}. Its dequantize method gives an array."
        )

    def __jax_array__(self) -> Array:
        return self.dequantize()

    __array_priority__ = 100  # NumPy leaves `array @ table` to us, as it must under jit.
    __add__, __radd__ = _decoding("__add__"), _decoding("__radd__")
    __sub__, __rsub__ = _decoding("__sub__"), _decoding("__rsub__")
    __mul__, __rmul__ = _decoding("__mul__"), _decoding("__rmul__")
    __truediv__, __rtruediv__ = _decoding("__truediv__"), _decoding("__rtruediv__")
    __matmul__, __rmatmul__ = _decoding("__matmul__"), _decoding("__rmatmul__")
    __pow__, __neg__, __abs__ = _decoding("__pow__"), _decoding("__neg__"), _decoding("__abs__")
    __lt__, __le__ = _decoding("__lt__"), _decoding("__le__")
    __gt__, __ge__ = _decoding("__gt__"), _decoding("__ge__")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.dequantize(), dtype)

    def __repr__(self) -> str:
        layout = f"bits={self.bits}, features={self._codec.width}"
        layout += ", is_float=True" * self._codec.is_float
        return f"QuantizedTable({self.packed!r}, {layout})"

    def tree_flatten_with_keys(self) -> tuple[list, Codec]:
        return [(jax.tree_util.GetAttrKey("packed"), self.packed)], self._codec

    def tree_flatten(self) -> tuple[tuple, Codec]:
        return (self.packed,), self._codec

    @classmethod
    def tree_unflatten(cls, codec: Codec, leaves: Any) -> Self:
        table = object.__new__(cls)
        table._codec, (table.packed,) = codec, leaves
        return table


jax.export.register_pytree_node_serialization(
    QuantizedTable,
    serialized_name="jembed.QuantizedTable",
    serialize_auxdata=lambda codec: json.dumps(
        [int(codec.bits), int(codec.width), codec.is_float]
    ).encode(),
    deserialize_auxdata=lambda data: Codec(*json.loads(bytes(data))),
)


def is_quantized(value: Any) -> bool:
    return isinstance(value, QuantizedTable)


@value_of.register(QuantizedTable)
class _QuantizedValue(TableValue):
    @property
    def physical(self) -> Any:
        return self.table.packed

    def with_physical(self, array: Any) -> QuantizedTable:
        return self.table._with(array)

    @property
    def codec(self) -> Codec:
        return dataclasses.replace(self.table._codec, width=self.table.shape[-1])

    def encode(self, rows: Array) -> Array:
        codes = _codecs.encode(rows, self.codec)
        return _codecs.cut_columns(codes, self.codec, self.table._num_parts)

    def decode(self) -> Array:
        return self.table.dequantize()


def _as_byte_matrix(packed: Any) -> Any:
    array = packed if isinstance(packed, Array) else np.asarray(packed)
    if array.dtype != np.uint8 or array.ndim != 2:
        raise ValueError(
            f"packed is {array.dtype} {list(array.shape)}, but must be uint8 [rows, bytes]."
            " jembed.quantize takes rows of floats."
        )
    return array
