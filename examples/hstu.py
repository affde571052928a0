"""Trains HSTU, which predicts each user's next item from histories that are never padded.

The model is from Zhai et al., "Actions Speak Louder than Words" (2024). If the data has times, its
attention also learns a bias for the time between an item and the one that is predicted.
"""

import argparse
import json
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common.datasets import load_timed_histories
from common.metrics import Ranking, measure_ranking, most_popular
from common.options import parse_options
from common.splits import hold_out_last
from flax import nnx
from jax import Array

import jembed

FEATURES = 50
BLOCKS = 2
LENGTH = 200
ITEMS_PER_BATCH = 1024
MOST_BAGS = 256
NEGATIVES = 256
TEMPERATURE = 0.05
DROPOUT = 0.2
LEARNING_RATE = 3e-3
EPOCHS = 60
EPOCHS_PER_VALIDATION = 5
TIME_BUCKETS = 129

ITEM, TIME = 0, 1  # The columns of a history.
small = nnx.initializers.normal(0.02)


def normed(x: Array) -> Array:
    return jax.nn.standardize(x, epsilon=1e-6)


class Block(nnx.Module):
    def __init__(self, length: int, dropout: float, has_times: bool, rngs: nnx.Rngs) -> None:
        self.inward = nnx.Linear(
            FEATURES, 4 * FEATURES, use_bias=False, kernel_init=small, rngs=rngs
        )
        self.by_distance = nnx.Param(small(rngs.params(), (length,)))
        self.by_time = nnx.Param(small(rngs.params(), (TIME_BUCKETS,))) if has_times else None
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.outward = nnx.Linear(FEATURES, FEATURES, rngs=rngs)

    def __call__(self, x: Array, bags: jembed.Bags) -> Array:
        length = self.by_distance.shape[0]

        def bias(queries: Array, keys: Array) -> Array:
            values = self.by_distance[jnp.clip(queries - keys, 0, length - 1)]
            if self.by_time is None:
                return values
            seconds = jnp.abs(bags.payload["next_time"][queries] - bags.payload["time"][keys])
            buckets = (jnp.log(jnp.maximum(seconds, 1)) / 0.301).astype(np.int32)
            return values + self.by_time[jnp.minimum(buckets, TIME_BUCKETS - 1)]

        u, v, q, k = jnp.split(nnx.silu(self.inward(normed(x)))[:, None], 4, axis=-1)
        attention = jembed.jagged_attention(
            q, k, v, bags, max_length=length, activation="silu", scale=1.0, bias=bias
        )
        return x + self.outward(self.dropout(u * normed(attention))[:, 0])


class HSTU(nnx.Module):
    def __init__(
        self, num_items: int, length: int, dropout: float, has_times: bool, rngs: nnx.Rngs
    ) -> None:
        self.item = jembed.Embed(num_items, FEATURES, embedding_init=small, rngs=rngs)
        self.position = jembed.Embed(length, FEATURES, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.blocks = nnx.List([Block(length, dropout, has_times, rngs) for _ in range(BLOCKS)])

    def __call__(self, bags: jembed.Bags) -> Array:
        """A vector for each item, made from it and from those before it in its own history."""
        x = self.dropout(self.item(bags) * FEATURES**0.5 + self.position(bags.positions))
        for block in self.blocks:
            x = block(x, bags)
        return x


def loss_fn(model: HSTU, bags: jembed.Bags, negatives: np.ndarray) -> Array:
    # The negatives are uniform, so their log_q would cancel.
    losses = model.item.sampled_softmax_cross_entropy(
        model(bags), bags.payload["next"], negatives, normalize=True, temperature=TEMPERATURE
    )
    return losses.mean(where=bags.mask)


@nnx.jit(donate_argnums=(0, 1))
def train_step(
    model: HSTU, optimizer: jembed.Optimizer, bags: jembed.Bags, negatives: np.ndarray
) -> Array:
    loss, grads = jembed.value_and_grad(loss_fn)(model, bags, negatives)
    optimizer.update(model, grads)
    return loss


def batches(windows: Iterable[np.ndarray]) -> Iterator[tuple[jembed.Bags, int]]:
    """Bags of one shape, and how many are real. A window's last row is only to be predicted."""

    def as_bags(taken: list[np.ndarray]) -> tuple[jembed.Bags, int]:
        now = np.concatenate([window[:-1] for window in taken])
        later = np.concatenate([window[1:] for window in taken])
        payload = {"time": now[:, TIME], "next": later[:, ITEM], "next_time": later[:, TIME]}
        lengths = np.pad([len(window) - 1 for window in taken], (0, MOST_BAGS - len(taken)))
        bags = jembed.Bags.from_lengths(
            now[:, ITEM], lengths, None, ITEMS_PER_BATCH, payload=payload
        )
        return bags, len(taken)

    taken: list[np.ndarray] = []
    used = 0
    for window in windows:
        if used + len(window) - 1 > ITEMS_PER_BATCH or len(taken) == MOST_BAGS:
            yield as_bags(taken)
            taken, used = [], 0
        taken.append(window)
        used += len(window) - 1
    yield as_bags(taken)


def shuffled_windows(
    histories: list[np.ndarray], length: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """One epoch. A history that is too long is cut at other places each time."""
    windows = []
    for history in histories:
        shift = rng.integers(length) if len(history) > length + 1 else 0
        for start in range(-shift, len(history) - 1, length):
            windows.append(history[max(start, 0) : start + length + 1])
    return [windows[index] for index in rng.permutation(len(windows))]


def evaluate(model: HSTU, histories: list[np.ndarray], targets: np.ndarray) -> Ranking:
    """The model is told when each user comes back, as a server would be, but not for what."""
    graph, state = nnx.split(nnx.view(model, deterministic=True))
    length = model.position.embedding.shape[0]
    windows = (
        np.vstack([history[-length:], [0, time]])
        for history, time in zip(histories, targets[:, TIME], strict=True)
    )
    users = [np.asarray(last_states(graph, state, bags))[:real] for bags, real in batches(windows)]
    items = np.asarray(model.item.embedding[...])
    items = items / np.linalg.norm(items, axis=1, keepdims=True)
    seen = [history[:, ITEM] for history in histories]
    return measure_ranking(np.concatenate(users), items, seen, targets[:, ITEM])


@jax.jit(static_argnums=0)
def last_states(graph: nnx.GraphDef[HSTU], state: nnx.State, bags: jembed.Bags) -> Array:
    return nnx.merge(graph, state)(bags)[bags.offsets[1:] - 1]


def add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--length", type=int, default=LENGTH, help="items to look back over (default: %(default)s)")
    add("--negatives", type=int, default=NEGATIVES, help="in a batch (default: %(default)s)")
    add("--dropout", type=float, default=DROPOUT, help="its rate (default: %(default)s)")
    add(
        "--learning-rate", type=float, default=LEARNING_RATE, help="at first (default: %(default)s)"
    )
    add("--no-times", action="store_true", help="leave out the bias for time")


def main() -> None:
    data_help = "a file with a user and their items on each line, or a MovieLens folder"
    options = parse_options(__doc__, data=data_help, epochs=EPOCHS, add_more=add_settings)
    if not min(options.negatives, options.learning_rate) > 0:
        raise SystemExit("--negatives and --learning-rate must be positive.")
    if not 0 < options.length <= ITEMS_PER_BATCH:
        raise SystemExit(f"--length is {options.length}, but must be from 1 to {ITEMS_PER_BATCH}.")
    if not 0 <= options.dropout < 1:
        raise SystemExit(f"--dropout is {options.dropout}, but must be 0 or more, and less than 1.")
    histories = load_timed_histories(options.data)
    last_item, last_time = np.concatenate(histories).max(axis=0).tolist()
    num_items, has_times = last_item + 1, last_time > 0 and not options.no_times
    test = hold_out_last(histories)
    train, _ = validation = hold_out_last(test[0])
    print(f"{len(histories):,} users, {num_items:,} items, with{'out' * (not has_times)} times")

    rng, sampler = np.random.default_rng(options.seed), jembed.NegativeSampler(num_items)
    model = HSTU(num_items, options.length, options.dropout, has_times, nnx.Rngs(options.seed))
    steps = options.epochs * len([*batches(shuffled_windows(train, options.length, rng))])
    rate = optax.linear_schedule(options.learning_rate, 0, steps)
    sparse = jembed.optim.adam(rate, b2=0.98)
    optimizer = jembed.Optimizer(model, optax.adam(rate, b2=0.98), sparse=sparse)
    best_model, best_ndcg, best_epoch = model, -1.0, 0
    for epoch in range(1, options.epochs + 1):
        losses = []
        for bags, _ in batches(shuffled_windows(train, options.length, rng)):
            negatives, _ = sampler.draw(rng, bags.payload["next"], options.negatives)
            losses.append(train_step(model, optimizer, bags, negatives))
        progress = f"epoch {epoch:3}  loss {np.mean(losses):.3f}"
        if epoch % EPOCHS_PER_VALIDATION == 0 or epoch == options.epochs:
            ranking = evaluate(model, *validation)
            progress += f"  validation {ranking}"
            if ranking.ndcg_at_10 > best_ndcg:
                # The next step donates the model's arrays, so the best ones must be copied.
                best_model, best_ndcg = jax.tree.map(jnp.copy, model), ranking.ndcg_at_10
                best_epoch = epoch
        print(progress, flush=True)

    seen, targets = held_out = validation if options.validate else test
    ranking = evaluate(best_model, *held_out)
    baseline = most_popular([own[:, ITEM] for own in seen], targets[:, ITEM], num_items)
    print(f"\nHSTU          {ranking}  (epoch {best_epoch})\nmost popular  {baseline}")
    if options.json:
        print(json.dumps({**ranking._asdict(), "most_popular": baseline._asdict()}))


if __name__ == "__main__":
    main()
