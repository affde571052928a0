"""Lookups and steps in drawn combinations of the features, against float64 NumPy."""

import contextlib
import itertools
import types

import combinations
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from offload_support import offload, server  # noqa: F401

import jembed
from jembed import sharding

import reference
from meshes import make_mesh
from support import f64

ROWS, WIDTH, LENGTHS, LONGEST, STEPS = 37, 6, (3, 0, 1, 4, 2), 4, 3
PADDING = {None: None, "row": 3, "outside": -1}
RATE, CLIP_NORM, INITIAL_VALUE, MAX_NORM, TEMPERATURE = 0.125, 0.5, 0.25, 3.0, 16
LOG_Q = np.random.default_rng(0).normal(size=ROWS).astype(np.float32)
# Decay shows which rows were touched, and a large epsilon how large their gradient was.
SETTINGS = {
    **dict.fromkeys(("sgd", "momentum"), (("weight_decay", 0.5),)),
    **dict.fromkeys(
        ("adagrad", "rowwise_adagrad", "adam", "partial_rowwise_adam", "lamb"),
        (("weight_decay", 0.5), ("eps", 1.0)),
    ),
    "lars": (("weight_decay", 0.5), ("trust_coefficient", 0.5)),
    "ftrl": (("l1", 0.1), ("l2", 0.3)),
}
RULES = {name: getattr(jembed.optim, name)(RATE, **dict(own)) for name, own in SETTINGS.items()}
RULES["from_optax"] = jembed.optim.from_optax(optax.adamw(RATE, eps=1.0, weight_decay=0.5))
RULES["frozen"] = jembed.optim.frozen()
# A slot of each rule, and what its twin calls that.
SLOTS = {
    **dict.fromkeys(("momentum", "lars"), ("velocity", "m")),
    **dict.fromkeys(("adagrad", "rowwise_adagrad"), ("accumulator", "s")),
    **dict.fromkeys(("adam", "lamb"), ("first_moment", "m")),
    "partial_rowwise_adam": ("second_moment", "v"),
    "from_optax": ("0.mu", "m"),
}
SCHEMES = {
    None: None,
    "gather": sharding.RowWise("x", exchange="gather"),
    "all_to_all": sharding.RowWise("x", exchange="all_to_all"),
    "blocks": sharding.RowWise("x", contiguous=True),
    "columns": sharding.ColumnWise("x"),
    "grid": sharding.Grid("x", "y"),
    "table": sharding.TableWise("x", 1),
    "replicated": sharding.Replicated(),
}


def pytest_generate_tests(metafunc):
    if "chosen" in metafunc.fixturenames:
        first, count = map(metafunc.config.getoption, ("draw_seed", "combinations"))
        drawn = [combinations.draw(seed) for seed in range(first, first + count)]
        cases = drawn or combinations.covering_all_pairs() + combinations.ONCE_WRONG
        if not drawn and not metafunc.config.getoption("large"):  # Each is slow to compile.
            cases = combinations.covering_all_pairs()[::4] + combinations.ONCE_WRONG
        metafunc.parametrize("chosen", cases, ids=combinations.name_of)


def test_every_possible_pair_of_choices_is_covered():
    covered = set().union(*map(combinations.pairs_of, combinations.covering_all_pairs()))
    drawn = set().union(*(combinations.pairs_of(combinations.draw(seed)) for seed in range(500)))
    assert drawn <= covered


class Case(types.SimpleNamespace):
    """One combination: its model, its batches, and the loss that it is trained on."""

    @property
    def limit(self):
        return MAX_NORM if self.max_norm else None

    @property
    def has_softmax(self):
        return self.scoring not in (None, "top_k")

    def keys_of(self, ids):
        ids = np.asarray(ids, np.int64)
        return np.where(ids < 0, ids, ids * (2**57 + 1) - 2**61) if self.virtual else ids

    def make_model(self, rows, memory):
        where = {"memory": memory, "sharding": SCHEMES[self.scheme]}
        if memory == "mapped":  # Some batches have more distinct ids than that.
            where |= {"memory": "pinned_host", "cache_rows": 4}
        placement = jembed.Placement(implementation=self.implementation, **where)
        padding_id = PADDING[self.padding]
        settings = {
            "dtype": np.float32,
            "param_dtype": jnp.dtype(self.dtype),
            "embedding_init": nnx.initializers.constant(INITIAL_VALUE) if self.virtual else rows,
            "padding_id": padding_id and int(self.keys_of(padding_id)),
            "placement": placement,
            "max_norm": self.limit,
        }
        size, rngs = None if self.virtual else ROWS, nnx.Rngs(0)
        if self.holder == "module" and self.mode is None:
            return jembed.Embed(size, WIDTH, name="item", **settings, rngs=rngs)
        if self.holder == "module":
            return jembed.EmbeddingBag(
                size, WIDTH, mode=self.mode, name="item", **settings, rngs=rngs
            )
        # The table does not start at its array's first row, and must leave its neighbour alone.
        beside = {name: settings[name] for name in ("placement", "param_dtype", "max_norm")}
        if isinstance(memory, jembed.Offload):
            beside = {}
        tables = {
            "other": jembed.Table(5, WIDTH, embedding_init=np.full((5, WIDTH), 7), **beside),
            "item": jembed.Table(size, WIDTH, mode=self.mode, **settings),
        }
        return jembed.EmbeddingCollection(tables, rngs=rngs)

    def table_of(self, model):
        return model if self.holder == "module" else model.tables["item"]

    def draw_bags(self, rng):
        lengths = {"matrix": (2,) * 5, "vector": (1,) * 5}.get(self.form, rng.permutation(LENGTHS))
        ids = rng.integers(0, rng.choice([6, ROWS, ROWS]), sum(lengths))
        if self.padding:
            ids[rng.integers(ids.size)] = PADDING[self.padding]
        weights = rng.uniform(0.5, 2, ids.size).astype(np.float32) if self.weights else None
        return jembed.Bags.from_lengths(ids, lengths, weights)

    def example(self, bags, rng):
        """What a data loader would make of `bags`, with the loss's derivative by the result."""
        ids, weights, example = self.keys_of(bags.ids), bags.weights, {}
        if self.form in ("matrix", "vector"):
            ids = ids.reshape(5, 2) if self.form == "matrix" else ids
            example["item"] = jembed.Keys(ids) if self.keys else ids.astype(np.int32)
            if weights is not None:
                example["weights"] = weights.reshape(ids.shape)
        else:
            if self.form == "spare":
                ids = np.append(ids, [1, 10**9, -5])
                weights = weights if weights is None else np.append(weights, [np.nan] * 3)
            kind = jembed.Keys if self.keys else jembed.Bags
            given = (
                {"payload": {"w": weights}} if self.weights == "payload" else {"weights": weights}
            )
            example["item"] = kind.from_lengths(ids, bags.lengths, **given)
        shape = (5, WIDTH) if self.mode else (5, LONGEST, WIDTH)
        return example | {"cotangent": rng.normal(size=shape).astype(np.float32)}

    def draw_candidates(self, rng):
        """Labels and negatives. They are of a few rows, so that some are equal."""
        few = np.append(rng.choice(ROWS, 6), [PADDING[self.padding]] if self.padding else [])
        shape = (12,) if self.scoring == "shared_negatives" else (5, 3)
        return rng.choice(few, 5).astype(np.int32), rng.choice(few, shape).astype(np.int32)

    def softmax_example(self, labels, negatives, rng):
        as_input = lambda ids: jembed.Keys(self.keys_of(ids), table="item") if self.keys else ids
        return {
            "labels": as_input(labels),
            "negatives": as_input(negatives),
            "log_q": (LOG_Q[labels], LOG_Q[negatives]),
            "where": np.arange(5) != 2,
            "loss_cotangent": rng.normal(size=5).astype(np.float32),
        }

    def fed(self, batches, model, optimizer):
        if self.quantized and self.tier in combinations.OFFLOADED:
            is_keys = lambda node: isinstance(node, jembed.Keys)
            split = lambda node: jembed.SplitKeys.from_keys(node) if is_keys(node) else node
            batches = jax.tree.map(split, batches, is_leaf=is_keys)
        elif self.keys:
            batches = jembed.prefetch(batches, model, optimizer)
        for batch in batches:
            if self.pack:
                batch = [e | {"packed": model.pack({"item": e["item"]})} for e in batch]
            if self.shard_batch:
                batch = sharding.shard_batch(batch, jax.sharding.get_mesh(), capacity=16)
            yield batch

    def look_up(self, model, example):
        """[batch, WIDTH], or [batch, LONGEST, WIDTH] if the bags are not pooled."""
        features = example.get("packed", {"item": example["item"]})
        inputs = features["item"]
        if self.weights == "payload":
            features |= {"item": (inputs := inputs.with_weights(inputs.payload["w"]))}
        if self.holder == "collection":
            rows = model(features)["item"]
        else:
            rows = model(inputs, *([example["weights"]] if "weights" in example else []))
        if self.mode:
            return rows
        if self.form in ("matrix", "vector"):
            rows = rows if self.form == "matrix" else rows[:, None]
            return jnp.pad(rows, ((0, 0), (0, LONGEST - rows.shape[1]), (0, 0)))
        return jembed.pad_sequences(rows, inputs, LONGEST)[0]

    def softmax(self, model, rows, example):
        """The lookup gives the queries, so their gradient reaches the table too."""
        table, queries = self.table_of(model), (rows if self.mode else rows[:, 0]) / TEMPERATURE
        if self.scoring == "softmax":
            return table.softmax_cross_entropy(queries, example["labels"], where=example["where"])
        ids, options = (example["labels"], example["negatives"]), ("log_q", "where")
        return table.sampled_softmax_cross_entropy(
            queries, *ids, **{n: example[n] for n in options}
        )

    def step(self, model, optimizer, batch):
        """Returns each example's lookup, and its softmax losses if it has any."""

        def loss(model, example):
            look_up = self.look_up if self.transform != "remat" else jax.checkpoint(self.look_up)
            rows = look_up(model, example)
            total = jnp.sum(rows * example["cotangent"])
            if not self.has_softmax:
                return total, (rows, None)
            softmax = self.softmax if self.transform != "remat" else jax.checkpoint(self.softmax)
            losses = softmax(model, rows, example)
            return total + jnp.sum(losses * example["loss_cotangent"]), (rows, losses)

        def both(model, batch):
            (first, rows), (second, more) = (loss(model, example) for example in batch)
            return first + second, [rows, more]

        grad = nnx.grad if self.transform == "dense" else jembed.grad
        if self.quantized:  # Nothing is left to train.
            grad = lambda function, **_: lambda *arguments: (None, function(*arguments)[1])
        if self.transform in ("scan", "vmap"):
            stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *batch)
            each = lambda example: grad(loss, has_aux=True)(model, example)
            mapped = jax.vmap(each) if self.transform == "vmap" else lambda x: jax.lax.map(each, x)
            grads, rows = mapped(stacked)
            grads = jembed.optim.accumulate(grads)
            rows = [jax.tree.map(lambda both, i=i: both[i], rows) for i in range(2)]
        elif self.transform == "accumulate":

            def in_a_branch(model, example):
                doubled = lambda: (lambda total, rows: (2 * total, rows))(*loss(model, example))
                if self.tier == "pinned_host":  # JAX cannot transpose its move inside a cond.
                    return doubled()
                zeros = lambda: jax.tree.map(jnp.zeros_like, doubled())
                return jax.lax.cond(example["cotangent"].sum() < np.inf, doubled, zeros)

            stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *batch)
            if self.quantized:
                grads, rows = None, jax.lax.map(lambda each: in_a_branch(model, each)[1], stacked)
            else:
                grads, rows = grad(in_a_branch, has_aux=True, accumulate=True)(model, stacked)
            rows = [jax.tree.map(lambda both, i=i: both[i], rows) for i in range(2)]
        elif self.transform == "twice":
            grads, rows = grad(both, has_aux=True)(model, batch)
        else:
            grads, rows = grad(loss, has_aux=True)(model, batch[0])
            rows = [rows]
        if not self.quantized:
            optimizer.update(model, grads)
        return rows

    def expected(self, rows, bags, candidates, example):
        """The lookup, the softmax losses, the gradient, and which rows it touches."""
        (rows, through_limit), cotangent = reference.limited(rows, self.limit), example["cotangent"]
        result, gradient, touched = self.expected_lookup(rows, bags, cotangent)
        if not self.has_softmax:
            return result, None, through_limit(gradient), touched
        padding_id = PADDING[self.padding or "outside"]
        labels = np.where(example["where"], candidates[0], padding_id)
        negatives, log_q, used = None, None, set(range(ROWS))
        if self.scoring != "softmax":
            negatives, log_q = np.broadcast_to(candidates[1], (5, candidates[1].shape[-1])), LOG_Q
            read = negatives[labels != padding_id] if candidates[1].ndim == 2 else negatives
            used = {*labels.tolist(), *read.ravel().tolist()}
        first = ... if self.mode else (slice(None), 0)
        losses, of_queries, of_rows = reference.softmax(
            result[first] / TEMPERATURE, rows, labels, example["loss_cotangent"], negatives, log_q,
            padding_id,
        )  # fmt: skip
        cotangent = f64(cotangent)
        cotangent[first] += of_queries / TEMPERATURE
        gradient = self.expected_lookup(rows, bags, cotangent)[1] + of_rows
        return result, losses, through_limit(gradient), touched | (used - {padding_id})

    def check_top_k(self, model, rows, has_row, rng):
        queries, ids = rng.normal(size=(12, WIDTH)).astype(np.float32), np.flatnonzero(has_row)
        rows, keys = reference.limited(rows, self.limit)[0][ids], self.keys_of(ids)
        padding = [self.keys_of(PADDING[self.padding])] if self.padding else []
        lists = [own[: rng.integers(3)] for own in reference.top_k(queries, rows, 2, ids=keys)[1]]
        expected = reference.top_k(queries, rows, 4, [[*own, *padding] for own in lists], keys)
        exclude = (jembed.Keys if self.virtual else jembed.Bags).from_lists(lists)
        find = lambda model, queries, bags: self.table_of(model).top_k(queries, 4, exclude=bags)
        if self.tier in ("device", "pinned_host") and self.transform != "eager":
            if self.shard_batch:
                mesh = jax.sharding.get_mesh()
                queries, exclude = sharding.shard_batch((queries, exclude), mesh, capacity=24)
            find = jax.jit(find)
        scores, found = find(model, queries, exclude)
        np.testing.assert_array_equal(found, expected[1])
        np.testing.assert_allclose(f64(scores), expected[0], 1e-5, 1e-5)

    def expected_lookup(self, rows, bags, cotangent):
        """The lookup, the gradient, and which rows it touches."""
        result, gradient, touched = np.zeros(cotangent.shape), np.zeros(rows.shape), set()
        for bag, places in enumerate(reference.members(bags, ROWS, PADDING[self.padding])):
            ids = bags.ids[places]
            weights = np.ones(ids.size) if bags.weights is None else f64(bags.weights[places])
            factors = np.tile(weights[:, None], WIDTH)
            if self.mode in ("mean", "sqrtn"):
                factors /= weights.sum() if self.mode == "mean" else np.linalg.norm(weights)
            if self.mode == "max" and places:
                factors *= np.arange(ids.size)[:, None] == (factors * rows[ids]).argmax(axis=0)
            where = bag if self.mode else (bag, np.array(places, int) - bags.offsets[bag])
            result[where] = (factors * rows[ids]).sum(axis=0) if self.mode else factors * rows[ids]
            np.add.at(gradient, ids, factors * f64(cotangent[where]))
            touched.update(ids.tolist())
        return result, gradient, touched

    def expected_step(self, rows, gradient, touched, states, number):
        if self.transform == "clip":
            gradient = gradient * min(1, CLIP_NORM / np.linalg.norm(gradient))
        name, rows = {"from_optax": "adam"}.get(self.rule, self.rule), rows.copy()
        for row in () if name == "frozen" else touched:
            arguments = rows[row], gradient[row], states[row], number, RATE
            rows[row] = getattr(reference, name)(*arguments, **dict(SETTINGS[name]))
        return rows


def mesh_context(name):
    if name is None:
        return contextlib.nullcontext()
    kind, sizes = name.split()
    return jax.set_mesh(make_mesh(*map(int, sizes.split("x")), explicit=kind == "explicit"))


@pytest.fixture
def case(chosen, request, _calls=itertools.count(1)):  # noqa: B008
    if chosen["implementation"] == "native" and jax.default_backend() != "cpu":
        chosen = chosen | {"implementation": None}
    if request.config.getoption("simulate_gpu"):
        chosen = chosen | {"implementation": "pallas"}
    if chosen["mesh"] and jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    if chosen["implementation"] == "pallas":
        request.getfixturevalue("few_rows_in_flight")
    with mesh_context(chosen["mesh"]):
        yield Case(**chosen)
    if next(_calls) % 500 == 0:
        jax.clear_caches()  # Each program holds memory maps.


@pytest.mark.standard_promotion
def test_lookups_and_steps_agree_with_float64(case, offload):
    rng = np.random.default_rng(list(combinations.name_of(vars(case)).encode()))
    rows = rng.choice([-1, 1], (ROWS, WIDTH)) * rng.uniform(0.5, 2, (ROWS, WIDTH))
    rows, keys = f64(rows.astype(jnp.dtype(case.dtype))), case.keys_of(np.arange(ROWS))
    is_offloaded = case.tier in combinations.OFFLOADED
    index = "device" if case.device_index else "host"
    cache_rows = 32 if case.has_softmax else 20
    trained = case.make_model(
        rows, offload(case.tier, cache_rows=cache_rows, index=index) if is_offloaded else case.tier
    )
    has_row = np.arange(ROWS) < (30 if case.virtual and case.rule != "frozen" else ROWS)
    if case.virtual:  # Training makes the other keys' rows.
        case.table_of(trained).write(keys[has_row], rows[has_row])
        rows[~has_row] = INITIAL_VALUE

    model, optimizer = trained, None
    if case.quantized:
        model = jembed.quantize(trained, {"item": case.quantized, ...: "int8"})
        decoded, levels = f64(case.table_of(model).read(keys)), {"int8": 255, "int4": 15}
        limit = np.abs(rows) / 16
        if case.quantized in levels:
            limit = np.ptp(rows, axis=1, keepdims=True) / levels[case.quantized] / 2 + 0.02
        assert (np.abs(decoded - rows) <= limit).all()
        rows = decoded
    else:
        sparse = {"item": RULES[case.rule], ...: RULES["frozen"]}
        clip_norm = CLIP_NORM if case.transform == "clip" else None
        optimizer = jembed.Optimizer(model, optax.sgd(RATE), sparse=sparse, clip_norm=clip_norm)

    count = 2 if case.transform in ("twice", "scan", "vmap", "accumulate") else 1
    steps = 1 if case.transform == "eager" and case.mesh else STEPS  # There each is compiled anew.
    bags = [[case.draw_bags(rng) for _ in range(count)] for _ in range(steps)]
    batches = [[case.example(each, rng) for each in own] for own in bags]
    candidates = [[case.draw_candidates(rng) for _ in own] for own in bags]
    for example, ids in zip(itertools.chain(*batches), itertools.chain(*candidates), strict=True):
        example |= case.softmax_example(*ids, rng) if case.has_softmax else {}
    is_dense = case.transform == "dense" or (case.scoring, case.holder) == ("softmax", "module")
    step = lambda *arguments: case.step(*arguments)
    step = step if case.transform == "eager" else nnx.jit(step, donate_argnums=(0, 1))
    table, states = case.table_of(model), [{} for _ in rows]
    # A 16-bit row is rounded once in a step, and a dense gradient once before that.
    rounding = 1e-5 if case.dtype == "float32" else float(jnp.finfo(case.dtype).eps)

    for index, batch in enumerate(case.fed(batches, model, optimizer)):
        results, gradient, touched = step(model, optimizer, batch), 0, set()
        inputs = bags[index], candidates[index], batches[index]
        for (result, losses), *own in zip(results, *inputs, strict=True):
            expected, expected_losses, own_gradient, own_rows = case.expected(rows, *own)
            np.testing.assert_allclose(f64(result)[:5], expected, 1e-5, 1e-5)
            if case.has_softmax:
                np.testing.assert_allclose(f64(losses)[:5], expected_losses, 1e-5, 1e-5)
            gradient, touched = gradient + own_gradient, touched | own_rows
        if case.quantized:
            continue
        touched = list(range(ROWS) if is_dense else touched)
        expected = case.expected_step(rows, gradient, touched, states, index + 1)
        has_row[touched] = True
        before, rows = rows, np.where(has_row[:, None], f64(table.read(keys)), INITIAL_VALUE)
        np.testing.assert_array_equal(table.contains(keys), has_row)
        np.testing.assert_array_equal(np.delete(rows, touched, 0), np.delete(before, touched, 0))
        slack = rounding if is_dense or case.scoring == "softmax" else 1e-5
        np.testing.assert_allclose(rows, expected, rounding, slack)

    assert index == steps - 1
    if case.rule in SLOTS and not case.quantized:
        found = optimizer.read_state(table, keys)[SLOTS[case.rule][0]].reshape(ROWS, -1)
        expected = [np.broadcast_to(s.get(SLOTS[case.rule][1], 0), found.shape[1]) for s in states]
        np.testing.assert_allclose(found, expected, 100 * slack, 10 * slack)
    if case.scoring == "top_k":
        case.check_top_k(model, rows, has_row, rng)
    if case.holder == "collection":
        assert (f64(model.tables["other"].read(np.arange(5))) == 7).all()
    case.table_of(trained).close()
