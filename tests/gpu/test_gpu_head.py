"""Compiles a large language model's head for the H100.

The test runs this file as a script, which does the compiling.
"""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jembed
from tests.gpu import absent_gpu

ROWS, WIDTH, TOKENS = 262_144, 2_048, 16_384
OPTIONS = {"soft_cap": 30.0, "z_loss": 1e-4, "label_smoothing": 0.1}


def compile_step(dtype, is_tied):
    """It updates its arguments in place, so that all the gradients count as temporaries."""

    def loss(embed, bias, states, tokens):
        states = states + embed(tokens) if is_tied else states
        return embed.softmax_cross_entropy(states, tokens, bias=bias, **OPTIONS).mean()

    def step(trained, tokens):
        value, grads = jembed.value_and_grad(loss, (0, 1, 2))(*trained, tokens)
        leaves, tree = jax.tree.flatten(trained)
        pairs = zip(leaves, jax.tree.leaves(grads), strict=True)
        return tree.unflatten([old - 0.1 * grad for old, grad in pairs]), value

    def make():
        embed = jembed.Embed(ROWS, WIDTH, dtype=dtype, rngs=nnx.Rngs(0))
        return (embed, jnp.zeros(ROWS), jnp.zeros((TOKENS, WIDTH), dtype)), jnp.zeros(TOKENS, "i4")

    return absent_gpu.compile_for(step, *jax.eval_shape(make), donate_argnums=0)


@pytest.mark.large
def test_a_head_with_every_option_holds_little_more_than_its_gradient():
    for name, program in absent_gpu.run_compiler_script(__file__).items():
        assert 2 < program.temporary_bytes / 2**30 <= 2.4, name


if __name__ == "__main__":
    # The blocks are sized for the default backend.
    with absent_gpu.compilers(), mock.patch.object(jax, "default_backend", return_value="gpu"):
        absent_gpu.report(
            {
                "alone": compile_step(jnp.float32, is_tied=False),
                "tied": compile_step(jnp.bfloat16, is_tied=True),
            }
        )
