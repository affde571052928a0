"""jembed and its peers in JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import jembed
from benchmarks.workload import EPS, LEARNING_RATE, Workload


class _Jax:
    def __init__(self, workload: Workload, device: str) -> None:
        if jax.default_backend() != device:
            raise RuntimeError(f"JAX runs on the {jax.default_backend()}, not on the {device}")
        self.workload = workload
        self.cotangent = jnp.asarray(workload.cotangent())

    def table(self, *_: Any) -> Array:
        place = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)
        table = jnp.zeros((self.workload.rows, self.workload.width))
        for start, block in self.workload.table_blocks():
            table = place(table, block, (start, 0)).block_until_ready()
        return table

    def load(self, ids: np.ndarray) -> Any:
        # Bags of one length need no offsets, which is the best case for XLA.
        return jnp.asarray(ids.reshape(self.workload.bags, -1))

    def wait(self, result: Array) -> None:
        result.block_until_ready()

    def to_numpy(self, result: Array) -> np.ndarray:
        return np.array(result)

    def peak_gpu_bytes(self) -> int:
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"]


class _Flax(_Jax):
    """A model and an optimizer, used as Flax's own guide shows."""

    def compile(self, model: Any, optimizer: Any, value_and_grad: Any, pool: Any) -> None:
        @nnx.jit(donate_argnums=(0, 1))
        def step(model: Any, optimizer: Any, batch: Any, cotangent: Array) -> Array:
            loss, grads = value_and_grad(lambda m: jnp.vdot(pool(m, batch), cotangent))(model)
            optimizer.update(model, grads)
            return loss

        self.lookup = functools.partial(jax.jit(pool), model)
        self.step = lambda batch: step(model, optimizer, batch, self.cotangent)


class Jembed(_Flax):
    out_of_range: Any = "warn"
    implementation: Any = None

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        # Asked for by name, the kernels fail where they would otherwise fall back to XLA.
        implementation = self.implementation or {"cpu": "native", "gpu": "pallas"}[device]
        model = jembed.EmbeddingBag(
            workload.rows,
            workload.width,
            embedding_init=nnx.initializers.zeros,
            out_of_range=self.out_of_range,
            placement=jembed.Placement(implementation=implementation),  # type: ignore[arg-type]
            rngs=nnx.Rngs(0),
        )
        for start, block in workload.table_blocks():
            model.write(np.arange(start, start + len(block)), block)
            jax.block_until_ready(model)
        rule = jembed.optim.rowwise_adagrad(LEARNING_RATE, eps=EPS)
        optimizer = jembed.Optimizer(model, optax.sgd(LEARNING_RATE), sparse=rule)
        self.compile(model, optimizer, jembed.value_and_grad, lambda model, bags: model(bags))

    def load(self, ids: np.ndarray) -> Any:
        return jax.device_put(jembed.Bags(ids, self.workload.offsets()))


class JembedUnchecked(Jembed):
    out_of_range = "skip"


class JembedOnXla(JembedUnchecked):
    implementation = "xla"


class FlaxEmbed(_Flax):
    """`nnx.Embed` with optax. The rule is row-wise, which costs less than `optax.adagrad`."""

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        model = nnx.Embed(
            workload.rows, workload.width, embedding_init=self.table, rngs=nnx.Rngs(0)
        )

        def init(params: Any) -> Any:
            return jax.tree.map(lambda table: jnp.zeros((len(table), 1)), params)

        def update(grads: Any, sums: Any, _: Any = None) -> tuple[Any, Any]:
            sums = jax.tree.map(lambda s, g: s + jnp.mean(g * g, 1, keepdims=True), sums, grads)
            return jax.tree.map(lambda s, g: g * -_rate(s), sums, grads), sums

        optimizer = nnx.Optimizer(model, optax.GradientTransformation(init, update), wrt=nnx.Param)
        self.compile(model, optimizer, nnx.value_and_grad, lambda model, ids: model(ids).sum(1))


def _rate(sums: Array) -> Array:
    return LEARNING_RATE / (jnp.sqrt(sums) + EPS)


class SparseJax(_Jax):
    """Sorts the ids, sums each one's gradient and scatters into a donated table."""

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        self.state = self.table(), jnp.zeros(workload.rows)

    def lookup(self, ids: Array) -> Array:
        return _pool(self.state[0], ids)

    def step(self, ids: Array) -> Array:
        loss, self.state = _sparse_step(self.state, ids, self.cotangent)
        return loss


@jax.jit
def _pool(table: Array, ids: Array) -> Array:
    # XLA fuses a gather into each addition, but not into a sum over an axis.
    return sum(table.at[column].get(mode="promise_in_bounds") for column in ids.T)  # type: ignore[return-value]


@functools.partial(jax.jit, donate_argnums=0)
def _sparse_step(state: tuple[Array, Array], ids: Array, cotangent: Array) -> tuple[Array, Any]:
    table, sums = state
    loss = jnp.vdot(_pool(table, ids), cotangent)
    bags = jnp.arange(ids.size) // ids.shape[1]
    ordered, bags = jax.lax.sort((ids.reshape(-1), bags), num_keys=1, is_stable=False)
    runs = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) != 0)
    grads = jax.ops.segment_sum(cotangent[bags], runs, ids.size, indices_are_sorted=True)
    rows = (len(table) + jnp.arange(ids.size)).at[runs].set(ordered, indices_are_sorted=True)
    # Unless the update depends on the lookup, XLA copies the table.
    rows += jnp.isnan(loss)
    distinct: dict[str, Any] = {"indices_are_sorted": True, "unique_indices": True}
    row_sums = sums.at[rows].get(mode="clip") + jnp.mean(grads * grads, axis=1)
    table = table.at[rows].add(grads * -_rate(row_sums)[:, None], mode="drop", **distinct)
    return loss, (table, sums.at[rows].set(row_sums, mode="drop", **distinct))
