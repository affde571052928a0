"""Random optax chains equal dense optax, or are refused when the optimizer is made.

`--combinations` draws more of them, and `--draw-seed` others.
"""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jembed

from support import assert_trees_close, normal

pytestmark = pytest.mark.standard_promotion

SHAPES = {"items": (5, 4), "users": (7, 4), "kernel": (4, 3), "bias": (3,)}
TABLES = ("items", "users")


def by_name(choose):
    """A function from the parameters to a tree of masks or labels."""

    def name_of(path):
        return next(name for name in SHAPES if name in jax.tree_util.keystr(path))

    return lambda params: jax.tree.map_with_path(lambda path, _: choose(name_of(path)), params)


BEFORE = {
    "clip": lambda: optax.clip(0.3),
    "clip_by_global_norm": lambda: optax.clip_by_global_norm(0.7),
    "zero_nans": optax.zero_nans,
    "add_decayed_weights": lambda: optax.add_decayed_weights(0.1),
    "trace": lambda: optax.trace(0.5, nesterov=True),
    "ema": lambda: optax.ema(0.5),
    "normalize": optax.normalize_by_update_norm,
    "adaptive_grad_clip": lambda: optax.adaptive_grad_clip(0.1),
    "clip_by_block_rms": lambda: optax.clip_by_block_rms(0.1),
    "centralize": optax.centralize,
    "add_noise": lambda: optax.add_noise(0.01, 0.5, key=0),
    "apply_every": lambda: optax.apply_every(2),
}
NEED_EVERY_ROW = (
    "adaptive_grad_clip", "clip_by_block_rms", "add_noise", "apply_every", "muon", "lamb",
    "lars", "adafactor", "sm3", "MultiSteps", "novograd", "fromage",
)  # fmt: skip
RATES = {
    "constant": lambda: 0.05,
    "cosine": lambda: optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 5),
}
OPTIMIZERS = {
    **{name: getattr(optax, name) for name in ("sgd", "adam", "adagrad", "rmsprop", "nadamw")},
    **{name: getattr(optax, name) for name in ("amsgrad", "adadelta", "radam", "yogi", "lamb")},
    **{name: getattr(optax, name) for name in ("lars", "novograd", "adan", "adamax")},
    "adafactor": functools.partial(optax.adafactor, min_dim_size_to_factor=2),
    "adamw": lambda rate: optax.adamw(rate, weight_decay=0.1),
    "masked adamw": lambda rate: optax.adamw(rate, mask=by_name(lambda name: name != "users")),
    "injected adamw": lambda rate: optax.inject_hyperparams(optax.adamw)(rate),
    "muon": optax.contrib.muon,
    "Muon for the kernel": lambda rate: optax.contrib.muon(
        rate,
        muon_weight_dimension_numbers=by_name(
            lambda name: optax.contrib.MuonDimensionNumbers() if name == "kernel" else None
        ),
    ),
}


def draw(rng, depth=0):
    """A transformation, and its description."""

    def pick(options):
        weights = [1 if name in NEED_EVERY_ROW else 3 for name in options]
        return rng.choices(list(options), weights)[0]

    def subset():
        return sorted(rng.sample(list(SHAPES), rng.randint(1, 3)))

    kinds = ["chain", "chain", "masked", "partition", "freeze", "apply_if_finite", "MultiSteps"]
    kind = pick(kinds) if rng.random() < (1, 0.6, 0.3, 0)[depth] else None
    if kind is None:
        name, rate = pick(OPTIMIZERS), pick(RATES)
        return OPTIMIZERS[name](RATES[rate]()), f"{name}({rate})"
    inner, text = draw(rng, depth + 1)
    if kind == "chain":
        name = rng.choice([pick(BEFORE), pick(BEFORE), "clip_by_global_norm"])
        return optax.chain(BEFORE[name](), inner), f"{name}, {text}"
    if kind == "masked":
        name, chosen = pick(BEFORE), subset()
        first = optax.masked(BEFORE[name](), by_name(chosen.__contains__))
        return optax.chain(first, inner), f"{name} for {chosen}, {text}"
    if kind == "apply_if_finite":
        return optax.apply_if_finite(inner, 3), f"apply_if_finite({text})"
    if kind == "MultiSteps":
        return optax.MultiSteps(inner, 2), f"MultiSteps({text})"
    other, other_text = (optax.set_to_zero(), "zero") if kind == "freeze" else draw(rng, depth + 1)
    chosen = subset()
    labels = by_name(lambda name: str(name in chosen))
    both = optax.partition({"True": other, "False": inner}, labels)
    return both, f"partition({other_text} for {chosen}; {text})"


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    count, seed = (30 if option("large") else 4) + option("combinations"), option("draw_seed")
    metafunc.parametrize("seed", [f"{seed}-{number}" for number in range(count)])


def loss_of(rows, params, scale):
    hidden = (rows("items") * rows("users")) @ params["kernel"] + params["bias"][None]
    return jnp.sin(hidden).sum() * scale


def first_params():
    return {name: jnp.asarray(normal(*shape)) for name, shape in SHAPES.items()}


def steps_of(text):
    """Ids that touch every row, and a factor for the loss."""
    rng, scales = np.random.default_rng(0), [1, 0.01, 1, 3, 0.5]
    if text.startswith("apply_if_finite"):
        scales[2] = np.inf
    ids = {name: np.tile(np.arange(9) % SHAPES[name][0], (5, 1)) for name in TABLES}
    return {name: rng.permuted(own, axis=1) for name, own in ids.items()}, np.float32(scales)


def by_optax(tx, steps):
    def step(both, batch):
        (params, state), (ids, scale) = both, batch
        grads = jax.grad(lambda p: loss_of(lambda name: p[name][ids[name]], p, scale))(params)
        changes, state = tx.update(grads, state, params)
        return optax.apply_updates(params, changes), state

    return run(step, (first_params(), tx.init(first_params())), steps)[0]


def run(step, both, steps):
    step = jax.jit(step)
    for number in range(len(steps[1])):
        both = step(both, jax.tree.map(lambda array: array[number], steps))  # noqa: B023
    return both


def with_a_tree(tx, sparse):
    optimizer = jembed.TreeOptimizer(tx, sparse=dict.fromkeys(TABLES, sparse))
    state = optimizer.init(first_params())

    def step(both, batch):
        (params, state), (ids, scale) = both, batch
        loss = lambda p: loss_of(lambda name: jembed.embedding(p[name], ids[name]), p, scale)
        return optimizer.apply(params, state, jembed.grad(loss)(params))

    return lambda steps: run(step, (first_params(), state), steps)[0]


def with_a_module(tx, sparse):
    def part(name, value):
        if name not in TABLES:
            return nnx.Param(value)
        return jembed.Embed(*value.shape, embedding_init=value, rngs=nnx.Rngs(0))

    model = nnx.Dict({name: part(name, value) for name, value in first_params().items()})
    optimizer = jembed.Optimizer(model, tx, sparse=sparse)

    def step(both, batch):
        (model, optimizer), (ids, scale) = both, batch
        dense = lambda m: {name: m[name][...] for name in ("kernel", "bias")}
        loss = lambda m: loss_of(lambda name: m[name](ids[name]), dense(m), scale)
        optimizer.update(model, jembed.grad(loss)(model))
        return model, optimizer

    return lambda steps: nnx.state(run(step, (model, optimizer), steps)[0])


def test_a_chain_equals_optax_or_is_refused(seed):
    rng = random.Random(seed)
    tx, text = draw(rng)
    print(text)
    try:
        train = rng.choice([with_a_tree, with_a_module])(tx, "tx")
    except ValueError as error:
        assert "cannot train table" in str(error)
        assert any(name in text for name in NEED_EVERY_ROW)
        print("refused")
    else:
        assert_trees_close(train(steps_of(text)), by_optax(tx, steps_of(text)), slack=20)
