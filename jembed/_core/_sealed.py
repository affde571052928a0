"""Arrays that JAX can pass around, but on which it refuses all arithmetic.

As plain integers, a gradient's ids would be doubled by `jax.tree.map(jnp.add, g, g)` and counted
by optax's norm. Random keys are JAX's one public kind of opaque array, so they are the wrapping.
"""

from typing import Any, NoReturn

import jax
import jax.extend.random
import numpy as np
from jax import Array, lax

from jembed._pickled import pickled

WAY_OUT = "use jembed.Optimizer, jembed.optim or .to_dense()"


@pickled
def _refuse(*_: Any) -> NoReturn:
    raise TypeError("this is a part of a jembed.SparseGrad, not a random key")


# The tag is what JAX's errors call the dtype, so it says what to do.
_WRAPPING = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="jembed_sparse_grad",
    tag=f"part of a jembed.SparseGrad: {WAY_OUT}",
)


@jax.custom_jvp
def seal(array: Array) -> Array:
    """Wraps a 32-bit or 64-bit array. A last axis is added, for the halves of 64 bits."""
    words = lax.bitcast_convert_type(array, np.uint32).reshape(*array.shape, -1, 1)
    return jax.random.wrap_key_data(words, impl=_WRAPPING)  # type: ignore[arg-type]


@seal.defjvp
def _(primals: Any, tangents: Any) -> NoReturn:
    raise NotImplementedError(
        "a SparseGrad cannot be differentiated with respect to its lookup's weights."
        " Take the inner gradient with jax.grad instead."
    )


def unseal(sealed: Array, dtype: Any) -> Array:
    words = jax.random.key_data(sealed)[..., 0]
    return lax.bitcast_convert_type(words[..., 0] if words.shape[-1] == 1 else words, dtype)
