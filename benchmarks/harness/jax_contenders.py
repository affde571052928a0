"""jembed and its peers in JAX."""

import functools
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import jembed
from benchmarks.workload import B1, B2, CACHED_SHARE, EPS, LEARNING_RATE, Batch, Workload


class _Jax:
    def __init__(self, workload: Workload, device: str) -> None:
        if jax.default_backend() != device:
            raise RuntimeError(f"JAX runs on the {jax.default_backend()}, not on the {device}")
        self.workload = workload

    def table(self, *_: Any) -> Array:
        place = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)
        firsts = self.workload.first_rows
        table = jnp.zeros((firsts[-1], self.workload.width), self.workload.dtype)
        for index, start, block in self.workload.table_blocks():
            table = place(table, block, (firsts[index] + start, 0)).block_until_ready()
        return table

    def to_device(self, array: np.ndarray) -> Array:
        return jax.device_put(array)

    def wait(self, result: Array) -> None:
        if type(result) is not np.ndarray:
            result.block_until_ready()

    def to_numpy(self, result: Array) -> np.ndarray:
        return np.array(result, np.float32)

    def profile(self, run: Callable[[], Any]) -> list[float]:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                run()
            (path,) = Path(folder).rglob("*.xplane.pb")
            data = jax.profiler.ProfileData.from_file(str(path))
        return [
            event.duration_ns / 1e9
            for plane in data.planes if "GPU" in plane.name
            for line in plane.lines if "Stream" in line.name
            for event in line.events
        ]  # fmt: skip

    def ceilings(self) -> dict[str, float]:
        """How fast a copy reads and writes, and the time of a call that does next to nothing."""
        negate = jax.jit(jnp.negative)

        def seconds(array: Array, calls: int) -> float:
            def queue() -> None:
                for _ in range(calls):
                    result = negate(array)
                self.wait(result)

            return min(timeit.repeat(queue, number=1, repeat=4)) / calls

        size = min(self.workload.first_rows[-1] * self.workload.width, 2**28)
        large = jax.random.uniform(jax.random.key(0), (size,))
        return {
            "copy_gigabytes_per_second": 2 * large.nbytes / seconds(large, 10) / 1e9,
            "empty_call_ms": 1e3 * seconds(jnp.ones(1), 100),
        }

    def peak_gpu_bytes(self) -> int:
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"]


def _loss(pooled: Array, cotangent: Array) -> Array:
    return (pooled.astype(np.float32) * cotangent).sum()


class _Flax(_Jax):
    """A model and an optimizer, bound to their step as the README shows."""

    def compile_lookup(self, model: Any, pool: Callable) -> None:
        self.model, self.pool = model, pool
        self.lookup: Callable[..., Any] = nnx.jit_partial(pool, model, graph=False)

    def compile_step(self, optimizer: Any, value_and_grad: Callable) -> None:
        def step(model: Any, optimizer: Any, batch: Any, cotangent: Array) -> Array:
            loss, grads = value_and_grad(lambda m: _loss(self.pool(m, batch), cotangent))(model)
            optimizer.update(model, grads)
            return loss

        def weighted_step(model: Any, optimizer: Any, bags: Any, cotangent: Array) -> Array:
            def loss(model: Any, weights: Array) -> Array:
                return _loss(model(jembed.Bags(bags.ids, bags.offsets, weights)), cotangent)

            _, (grads, of_weights) = value_and_grad(loss, argnums=(0, 1))(model, bags.weights)
            optimizer.update(model, grads)
            return of_weights

        own = weighted_step if self.workload.weighted else step
        self.step: Any = self.bind(own, optimizer)

    def bind(self, step: Callable, optimizer: Any) -> Callable:
        return nnx.jit_partial(step, self.model, optimizer, donate_argnums=0, graph=False)


class Jembed(_Flax):
    out_of_range: Any = "warn"
    implementation: Any = None
    may_bind, is_bound = True, False

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        # Asked for by name, the kernels fail where they would otherwise fall back to XLA.
        implementation = self.implementation or {"cpu": "native", "gpu": "pallas"}[device]
        options: dict[str, Any] = {
            "param_dtype": workload.dtype,
            "embedding_init": nnx.initializers.zeros,
            "out_of_range": self.out_of_range,
            "placement": self.placement(implementation),
        }
        model: Any
        if isinstance(workload.rows, tuple):
            specs = {
                str(i): jembed.Table(n, workload.width, **options)
                for i, n in enumerate(workload.rows)
            }
            model = jembed.EmbeddingCollection(specs, rngs=nnx.Rngs(0))
            tables = list(model.tables.values())
            self.compile_lookup(model, lambda model, features: model(features, concat=True))
        else:
            module = jembed.EmbeddingBag if workload.bag_size else jembed.Embed
            model = module(workload.rows, workload.width, **options, rngs=nnx.Rngs(0))
            tables = [model]
            self.compile_lookup(model, lambda model, bags: model(bags))
            self.is_bound = device == "cpu" and self.may_bind
        for index, start, block in workload.table_blocks():
            tables[index].write(np.arange(start, start + len(block)), block)
            jax.block_until_ready(model)
        if self.is_bound:
            self.lookup = jembed.bind_lookup(model)

    def placement(self, implementation: Any) -> jembed.Placement:
        return jembed.Placement(implementation=implementation)

    def rule(self, name: str) -> jembed.optim.Rule:
        options = {} if name == "sgd" else {"eps": EPS}
        # No peer rounds stochastically on a CPU.
        return getattr(jembed.optim, name)(LEARNING_RATE, **options, stochastic_rounding=False)

    def use_rule(self, name: str) -> None:
        self.step = None  # It holds the state of the rule before.
        optimizer = jembed.Optimizer(self.model, optax.sgd(LEARNING_RATE), sparse=self.rule(name))
        self.compile_step(optimizer, jembed.value_and_grad)

    def load(self, workload: Workload, batch: Batch) -> Any:
        if isinstance(workload.rows, tuple):
            bags = {str(i): jembed.Bags(*own) for i, own in enumerate(workload.by_table(batch))}
            return jax.device_put(self.model.pack(bags))
        return jax.device_put(self._one_table(workload, batch))

    def load_for_lookup(self, workload: Workload, batch: Batch) -> Any:
        return self._one_table(workload, batch) if self.is_bound else self.load(workload, batch)

    def _one_table(self, workload: Workload, batch: Batch) -> Any:
        return jembed.Bags(*batch, workload.weights(batch)) if workload.bag_size else batch.ids


class JembedUnderJit(Jembed):
    may_bind = False


class JembedUnderNnxJit(JembedUnderJit):
    def bind(self, step: Callable, optimizer: Any) -> Callable:
        return functools.partial(nnx.jit(step, donate_argnums=(0, 1)), self.model, optimizer)


class JembedUnchecked(JembedUnderJit):
    out_of_range = "skip"


class JembedOnXla(JembedUnchecked):
    implementation = "xla"


class JembedCached(JembedUnderJit):
    share = CACHED_SHARE

    def placement(self, implementation: Any) -> jembed.Placement:
        rows = int(self.share * max(self.workload.sizes))
        return jembed.Placement(implementation="pallas", memory="pinned_host", cache_rows=rows)


class JembedUncached(JembedCached):
    share = 0


class FlaxEmbed(_Flax):
    """`nnx.Embed` with optax, for one table. Row-wise Adagrad costs less than `optax.adagrad`."""

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        (rows,) = workload.sizes
        model = nnx.Embed(rows, workload.width, embedding_init=self.table, rngs=nnx.Rngs(0))
        self.compile_lookup(model, lambda model, ids: model(ids).sum(1))

    def use_rule(self, name: str) -> None:
        def init(params: Any) -> Any:
            return jax.tree.map(lambda table: jnp.zeros((len(table), 1)), params)

        def update(grads: Any, sums: Any, _: Any = None) -> tuple[Any, Any]:
            sums = jax.tree.map(lambda s, g: s + jnp.mean(g * g, 1, keepdims=True), sums, grads)
            return jax.tree.map(lambda s, g: g * -_rate(s), sums, grads), sums

        if name != "rowwise_adagrad":
            raise NotImplementedError(name)
        tx = optax.GradientTransformation(init, update)
        self.compile_step(nnx.Optimizer(self.model, tx, wrt=nnx.Param), nnx.value_and_grad)

    def load(self, workload: Workload, batch: Batch) -> Any:
        return jax.device_put(batch.ids.reshape(workload.bags, -1))


def _rate(sums: Array) -> Array:
    return LEARNING_RATE / (jnp.sqrt(sums) + EPS)


class SparseJax(_Jax):
    """Scatters into one donated array of all the tables, after a sort if the rule has state."""

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        self.weights = self.table()

    def use_rule(self, name: str) -> None:
        self.rule, self.state = name, []
        shapes = {"sgd": [], "rowwise_adagrad": [self.weights.shape[:1]]}
        self.state = [*map(jnp.zeros, shapes.get(name, [self.weights.shape] * 2 + [()]))]

    def load(self, workload: Workload, batch: Batch) -> Any:
        ids, lengths = workload.stacked_ids(batch), np.diff(batch.offsets)
        tables = len(workload.sizes)
        places = np.arange(lengths.size, dtype=np.int32).reshape(-1, tables).T.reshape(-1)
        if lengths.min() < lengths.max():
            return jax.device_put((ids, np.repeat(places, lengths))), lengths.size, tables
        # Bags of one length need no offsets, which is the best case for XLA.
        by_place = ids.reshape(lengths.size, -1)[np.argsort(places)]
        return jax.device_put((by_place, None)), lengths.size, tables

    def lookup(self, batch: Any) -> Array:
        return _pool(self.weights, *batch)

    def step(self, batch: Any, cotangent: Array) -> Array:
        loss, self.weights, self.state = _sparse_step(
            self.weights, self.state, cotangent, self.rule, *batch
        )
        return loss


@functools.partial(jax.jit, static_argnums=(2, 3))
def _pool(table: Array, batch: Any, num_bags: int, tables: int) -> Array:
    ids, bags = batch

    def rows(ids: Array) -> Array:
        return table.at[ids].get(mode="promise_in_bounds").astype(np.float32)

    if bags is not None:
        sums = jax.ops.segment_sum(rows(ids), bags, num_bags, indices_are_sorted=tables == 1)
    elif ids.shape[1] <= 20:  # XLA fuses a gather into each addition, but not into a sum.
        sums = functools.reduce(jnp.add, map(rows, ids.T))
    else:
        twenties = ids.reshape(num_bags, -1, 20).swapaxes(0, 1)
        sums = jax.lax.map(lambda own: _pool(table, (own, None), num_bags, 1), twenties).sum(0)
    return sums.reshape(num_bags // tables, -1)


@functools.partial(jax.jit, donate_argnums=(0, 1), static_argnums=(3, 5, 6))
def _sparse_step(
    table: Array, state: list, cotangent: Array, rule: str, batch: Any, num_bags: int, tables: int
) -> tuple[Array, Array, list]:
    loss = _loss(_pool(table, batch, num_bags, tables), cotangent)
    ids, bags = batch
    bags = jnp.arange(ids.size) // ids.shape[1] if bags is None else bags
    # Unless the update depends on the lookup, XLA copies the table.
    ids, cotangent = ids.reshape(-1) + jnp.isnan(loss), cotangent.reshape(num_bags, -1)
    if rule == "sgd":
        changes = (cotangent * -LEARNING_RATE).astype(table.dtype)[bags]
        return loss, table.at[ids].add(changes, mode="promise_in_bounds"), state

    ordered, bags = jax.lax.sort((ids, bags), num_keys=1, is_stable=False)
    runs = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) != 0)
    grads = jax.ops.segment_sum(cotangent[bags], runs, ids.size, indices_are_sorted=True)
    rows = (len(table) + jnp.arange(ids.size)).at[runs].set(ordered, indices_are_sorted=True)
    distinct: dict[str, Any] = {"mode": "drop", "indices_are_sorted": True, "unique_indices": True}
    old = [slot.at[rows].get(mode="clip") for slot in state[:2]]
    if rule == "rowwise_adagrad":
        new = [old[0] + jnp.mean(grads * grads, axis=1)]
        changes, counts = grads * -_rate(new[0])[:, None], []
    else:
        new = [B1 * old[0] + (1 - B1) * grads, B2 * old[1] + (1 - B2) * grads * grads]
        counts = [state[2] + 1]
        changes = new[0] / (1 - B1 ** counts[0]) * -_rate(new[1] / (1 - B2 ** counts[0]))
    slots = [
        slot.at[rows].set(values, **distinct) for slot, values in zip(state, new, strict=False)
    ]
    return loss, table.at[rows].add(changes.astype(table.dtype), **distinct), slots + counts
