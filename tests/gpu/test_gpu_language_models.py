"""The tables of language models at their real sizes, which this script compiles for H100s."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

import jembed
from jembed.sharding import RowWise
from tests.gpu import absent_gpu

GIB = 2**30
HASHER = jembed.NgramHasher(129_280, max_order=4, num_heads=8, base_size=16_000_000, layers=(1, 14))
TABLE_BYTES = [HASHER.num_rows(layer) * 256 * 2 for layer in HASHER.layers]


def with_optimizer(model):
    return model, jembed.Optimizer(model, optax.sgd(1), sparse=jembed.optim.rowwise_adagrad(0.1))


def n_gram_tables(layers=HASHER.layers, **place):
    options = {"param_dtype": jnp.bfloat16, "placement": jembed.Placement(**place)}
    tables = [jembed.Embed(HASHER.num_rows(n), 256, **options, rngs=nnx.Rngs(n)) for n in layers]
    return with_optimizer(nnx.List(tables))


def step_of(loss):
    def step(model, optimizer, tokens):
        optimizer.update(model, jembed.grad(loss)(model, tokens))
        return model, optimizer

    return step


def n_gram_loss(model, tokens):
    found = (table(HASHER(tokens, n)) for table, n in zip(model, HASHER.layers, strict=False))
    return jnp.tanh(sum(found)).sum(dtype=np.float32)


def loss_of_layers(model, tokens):
    layer = nnx.remat(lambda hidden, table: jnp.tanh(hidden + table(tokens)))
    first = jnp.zeros((*tokens.shape, 256))
    return nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(first, model).sum()


def decode(model, _, tokens):
    def one_more(state):
        rows = model[0](HASHER(state[1], 1)[:, -1])
        return state[0] + 1, jnp.roll(state[1], -1, 1).at[:, -1].set(rows.sum(1).argmax(-1))

    return jax.lax.while_loop(lambda state: state[0] < 64 + state[1][0, 0], one_more, (0, tokens))


def attend(q, by_distance, offsets):
    def loss(q, by_distance):
        bags = jembed.Bags(jnp.zeros(len(q), np.int32), offsets)
        bias = lambda i, j: by_distance[i - j]
        out = jembed.jagged_attention(q, q, q, bags, max_length=1024, bias=bias)
        return jnp.square(out).sum()

    return jax.grad(loss, (0, 1))(q, by_distance)


def placed(make, tokens, devices):
    """Shapes in place of a model, an optimizer and tokens, which are all cut along a first axis."""
    mesh = Mesh(np.array(devices), ("x",))

    def place(leaf):
        on_host = jax.typeof(leaf).memory_space == jax.memory.Space.Host
        kind = {"memory_kind": "pinned_host"} if on_host else {}
        if len(devices) == 1:
            return leaf.update(sharding=make_single_device_sharding(devices[0], **kind))
        return leaf.update(sharding=NamedSharding(mesh, P(*["x"][: leaf.ndim]), **kind))

    return jax.tree.map(
        place, (*jax.eval_shape(lambda: make(mesh)), jax.ShapeDtypeStruct(tokens, "i4"))
    )


def compile_all():
    cards, cpus, donated = (
        absent_gpu.devices(count=8),
        jax.devices()[:8],
        {"donate_argnums": (0, 1)},
    )
    pinned = {"memory": "pinned_host", "cache_rows": 10**6, "implementation": "pallas"}
    per_layer = nnx.vmap(lambda key: jembed.Embed(262_144, 256, rngs=nnx.Rngs(key)))
    on_cards, with_host = absent_gpu.compile_as_placed, absent_gpu.compile_with_host_memory

    def sharded(**place):
        return lambda mesh: n_gram_tables(device=mesh.abstract_mesh, sharding=RowWise("x"), **place)

    def layers(_):
        return with_optimizer(per_layer(jax.random.split(jax.random.key(0), 30)))

    step, one_pinned = step_of(n_gram_loss), lambda _: n_gram_tables([1], **pinned)
    shapes = ((65_536, 2, 32), "f4"), ((1024,), "f4"), ((641,), "i4")
    return {
        "attention": absent_gpu.compile_for(attend, *(jax.ShapeDtypeStruct(*s) for s in shapes)),
        "sharded": on_cards(step, *placed(sharded(), (8, 4096), cards), **donated),
        "layers": on_cards(
            step_of(loss_of_layers), *placed(layers, (1, 256), absent_gpu.devices()), **donated
        ),
        "decoding": with_host(decode, *placed(one_pinned, (16, 4), cpus[:1])),
        "pinned": with_host(step, *placed(sharded(**pinned), (8, 4096), cpus), **donated),
    }


@pytest.mark.large
def test_they_fit_and_are_never_copied():
    programs = absent_gpu.run_compiler_script(__file__)
    attention, sharded, layers, decoding, pinned = programs.values()
    assert attention.temporary_bytes < 200e6
    assert sharded.aliased_bytes >= sum(TABLE_BYTES) // 8
    assert sharded.aliased_bytes + sharded.temporary_bytes < 48 * GIB
    # One of the 30 layers has a quarter of a GiB.
    assert layers.aliased_bytes > 7.5 * GIB and layers.temporary_bytes < GIB // 8
    assert decoding.temporary_bytes < 1 << 20 and decoding.host_temporary_bytes == 0
    assert pinned.host_aliased_bytes >= sum(TABLE_BYTES) // 8 and pinned.host_temporary_bytes == 0
    assert pinned.aliased_bytes + pinned.temporary_bytes < 4 * GIB


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    with absent_gpu.as_if_present():
        absent_gpu.report(compile_all())
