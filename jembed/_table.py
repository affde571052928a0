"""The description of one table of a collection."""

import dataclasses
import operator
from typing import Any, get_args

import jax.numpy as jnp
from jax.typing import DTypeLike

from jembed import _lookups
from jembed._first_values import DEFAULT_INITIALIZER
from jembed._kernel_types import OutOfRange
from jembed._lookups import Mode
from jembed._placement import Placement


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """One table of an `EmbeddingCollection`.

    `mode` is that of `EmbeddingBag`, or None for one row for each id. The other fields are the
    arguments of `Embed`.
    """

    num_embeddings: int
    features: int
    _: dataclasses.KW_ONLY
    mode: Mode | None = "sum"
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Any = dataclasses.field(default=DEFAULT_INITIALIZER, repr=False)
    padding_id: int | None = None
    out_of_range: OutOfRange = "warn"
    placement: Placement | None = None

    def __post_init__(self) -> None:
        for name in ("num_embeddings", "features"):
            size = getattr(self, name)
            if not hasattr(size, "__index__") or size < 1:
                raise ValueError(f"{name} is {size!r}, but must be an integer, 1 or more.")
            object.__setattr__(self, name, operator.index(size))
        for dtype in (self.dtype, self.param_dtype):
            if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
                raise TypeError(f"a table's dtypes must be float types, not {jnp.dtype(dtype)}.")
        if self.placement is not None and not isinstance(self.placement, Placement):
            raise TypeError(f"placement is {self.placement!r}, but must be a jembed.Placement.")
        check_mode(self.mode)
        policy = _lookups.id_policy(self.num_embeddings, self.padding_id, self.out_of_range, None)
        object.__setattr__(self, "padding_id", policy.padding_id)


def check_mode(mode: Any) -> None:
    _lookups.check_choice("mode", mode, (*get_args(Mode), None))
