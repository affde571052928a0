"""What programs written against a release rely on: its signatures, and what they have pickled.

Run as a script with a release installed, it writes that release's fixtures into a new folder.
"""

import enum
import inspect
import json
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jembed
from jembed import Bags, Keys, Placement, Table, optim, sharding

ROWS = np.arange(1, 25, dtype=np.float32).reshape(6, 4)
IDS = np.array([[1, 5], [0, 0]])


def public_names():
    for module in (jembed, jembed.optim, jembed.sharding, jembed.linen):
        for name in module.__all__:
            if inspect.ismodule(value := getattr(module, name)):
                continue
            yield (path := f"{module.__name__}.{name}"), value
            bases = value.__mro__ if inspect.isclass(value) else ()
            own = {
                key for base in bases if base.__module__.startswith("jembed") for key in vars(base)
            }
            for member in sorted(own):
                if not member.startswith("_") or member in ("__init__", "__call__"):
                    yield f"{path}.{member}", getattr(value, member, None)


def describe(value):
    """A function's parameters as [name, kind, default], an enum's number, or None."""
    if isinstance(value, enum.Enum):
        return value.value
    if not inspect.isroutine(value):
        return None

    def default(parameter):
        if parameter.default is parameter.empty:
            return "required"
        is_plain = isinstance(parameter.default, int | float | str | None)
        return repr(parameter.default) if is_plain else "optional"

    return [[p.name, p.kind.name, default(p)] for p in inspect.signature(value).parameters.values()]


def signatures():
    return {name: describe(value) for name, value in public_names()}


def _embed(**options):
    return jembed.Embed(6, 4, embedding_init=ROWS, rngs=nnx.Rngs(0), **options)


def _collection():
    tables = {name: Table(6, 4, embedding_init=ROWS, padding_id=0) for name in "ab"}
    return jembed.EmbeddingCollection(tables, {"c": "a"}, rngs=nnx.Rngs(0))


def _frozen_virtual():
    model = jembed.EmbeddingBag(None, 4, placement=Placement(memory="dram"), rngs=nnx.Rngs(0))
    model.write([2**60, -7], ROWS[:2])
    return jembed.for_serving(model, dtype="int8")


def _gradient(table=ROWS):
    return jembed.grad(lambda table: jembed.embedding(table, IDS).sum())(table)


def _step_of(rule, state=None):
    return rule.apply(ROWS, state or rule.init(ROWS), _gradient())[0]


def _tree_optimizer():
    return jembed.TreeOptimizer(optax.sgd(0.1), sparse=optim.adam(0.1))


def _tree_step(state):
    return _tree_optimizer().apply({"embedding": ROWS}, state, {"embedding": _gradient()})[0]


def _linen():
    return jembed.linen.EmbeddingCollection({"a": Table(6, 4, embedding_init=ROWS)})


def _plan():
    mesh = jax.sharding.AbstractMesh((4,), ("x",))
    tables = {"a": Table(10**6, 8, embedding_init=np.zeros)}
    return sharding.plan(tables, mesh, ids_per_batch=64, sparse=optim.sgd(1), memory_bytes=1e9)


def _offloaded():
    return _embed(placement=Placement(memory="dram"))


def _mapped():
    return _embed(placement=Placement(memory="pinned_host", cache_rows=2, implementation="pallas"))


def _sharded():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))
    with jax.set_mesh(mesh):
        table = _embed(placement=Placement(sharding=sharding.RowWise("x"))).embedding.get_value()
    return jax.tree.map(np.asarray, table)


def _dense_and_table():
    return nnx.Dict(table=_embed(), bias=nnx.Param(ROWS[0]))


def _initial_rows(table):
    return jembed.EmbeddingCollection({"a": table}, rngs=nnx.Rngs(0)).tables["a"].embedding


SCHEMES = (
    sharding.RowWise("x", exchange="gather"),
    sharding.ColumnWise("x"),
    sharding.Grid("x", "y"),
    sharding.TableWise("x", 1),
    sharding.Replicated(),
)
RULES = "sgd", "momentum", "adagrad", "rowwise_adagrad", "partial_rowwise_adam", "lamb", "lars"
ERRORS = "StoreError", "CheckpointError", "BadIdWarning", "PerformanceWarning", "RecoveryWarning"
# How to make each object, and a use whose result must be the same for its unpickled copy.
PICKLED = {
    "bags": (lambda: Bags.from_lists([[1], [2, 3]], [[2], [1, 3]]), lambda b: _embed()(b)),
    "keys": (lambda: Keys.from_lists([[2**60], [-7]]), lambda keys: _frozen_virtual()(keys)),
    "split keys": (lambda: jembed.SplitKeys.from_keys([[2**60]]), lambda k: _frozen_virtual()(k)),
    "placements": (lambda: [Placement(sharding=scheme) for scheme in SCHEMES], repr),
    "offload": (lambda: Placement(memory=jembed.Offload("ssd", path="/data", cache_rows=9)), repr),
    "table": (lambda: Table(6, 4, embedding_init=ROWS, mode="max"), _initial_rows),
    "default table": (lambda: Table(6, 4), _initial_rows),
    "quantized": (lambda: jembed.quantize(ROWS, "int4"), lambda t: jembed.embedding(t, IDS)),
    "float8": (lambda: jembed.quantize(ROWS, "float8"), lambda t: jembed.embedding(t, IDS)),
    "embed": (lambda: _embed(padding_id=5), lambda model: (model(IDS), model.read([2]))),
    "pinned": (lambda: _embed(placement=Placement(memory="pinned_host")), lambda m: m(IDS)),
    "collection": (_collection, lambda model: (model({"c": IDS}), model.tables["b"].read([1]))),
    "collection's table": (lambda: _collection().tables["b"], lambda table: table.embedding),
    "packed": (lambda: _collection().pack({"b": IDS}), lambda packed: _collection()(packed)),
    "state": (lambda: nnx.state(_embed()), lambda s: nnx.merge(nnx.graphdef(_embed()), s)(IDS)),
    "frozen virtual": (_frozen_virtual, lambda model: model(Keys([[-7, 3]]))),
    "gradient": (_gradient, lambda grad: grad.to_dense()),
    "rules": (lambda: [optim.adam(0.1), optim.ftrl(0.1)], lambda rules: [*map(_step_of, rules)]),
    "frozen rule": (optim.frozen, _step_of),
    "rule state": (lambda: optim.adam(0.1).init(ROWS), lambda s: _step_of(optim.adam(0.1), s)),
    "tree state": (lambda: _tree_optimizer().init({"embedding": ROWS}), _tree_step),
    "linen": (
        lambda: _linen().init(jax.random.key(0), {"a": IDS}),
        lambda variables: _linen().apply(variables, {"a": IDS}),
    ),
    "plan": (_plan, str),
    "flush and stats": (lambda: (_offloaded().flush(), _offloaded().stats()), repr),
    "every rule": (
        lambda: [getattr(optim, name)(0.1) for name in RULES],
        lambda rules: [*map(_step_of, rules)],
    ),
    "optimizer's state": (
        lambda: nnx.state(jembed.Optimizer(_collection(), optax.sgd(1), sparse=optim.adam(0.1))),
        jax.tree.leaves,
    ),
    "mapped": (_mapped, lambda model: (model(IDS), model.stats())),
    "sharded": (_sharded, lambda table: (table.shape, jax.tree.leaves(table))),
    "frozen": (lambda: jembed.for_serving(_dense_and_table()), lambda model: model["table"](IDS)),
    "sampler": (lambda: jembed.NegativeSampler.from_counts([3, 1]), jax.tree.leaves),
    "hasher": (
        lambda: jembed.NgramHasher(6, max_order=3, num_heads=2, base_size=50, layers=(2, 1)),
        lambda hasher: hasher(IDS, 1),
    ),
    "errors": (lambda: [getattr(jembed, name)("cause") for name in ERRORS], repr),
}


def write_fixtures(folder):
    folder.mkdir()
    lines = [f"{json.dumps(name)}: {json.dumps(own)}" for name, own in signatures().items()]
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    pickles = {}
    for name, (make, _) in PICKLED.items():
        try:
            pickle.loads(data := pickle.dumps(make()))
            pickles[name] = data
        except (AttributeError, TypeError, ValueError, pickle.PicklingError) as error:
            print(f"This release cannot pickle {name!r}: {error}")
    (folder / "pickles.pickle").write_bytes(pickle.dumps(pickles))


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
