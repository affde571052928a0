"""Trains SASRec, a transformer that predicts each user's next item.

The model is from Kang and McAuley, "Self-Attentive Sequential Recommendation" (2018). The loss
here is a sampled softmax, which needs fewer epochs than the paper's single negative.
"""

import argparse
import json
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common.datasets import PADDING, load_histories
from common.metrics import Ranking, measure_ranking, most_popular
from common.options import parse_options
from common.splits import hold_out_last
from flax import nnx
from jax import Array

import jembed

FEATURES = 64
BLOCKS = 2
LENGTH = 32
ROWS_PER_BATCH = 32
NEGATIVES = 1024
DROPOUT = 0.5
LEARNING_RATE = 2e-3
EPOCHS = 30
USERS_AT_ONCE = 256
PATIENCE = 8  # The validation figure is noisy when there are few users.


class Batch(NamedTuple):
    """All but `negatives` are [rows, length]. A row holds several short histories end to end."""

    items: np.ndarray
    positions: np.ndarray
    next_items: np.ndarray
    negatives: np.ndarray


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, dropout: float) -> None:
        self.attention_norm = nnx.LayerNorm(FEATURES, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(1, FEATURES, decode=False, rngs=rngs)
        self.feed_forward = nnx.Sequential(
            nnx.LayerNorm(FEATURES, rngs=rngs),
            nnx.Linear(FEATURES, FEATURES, rngs=rngs),
            nnx.relu,
            nnx.Linear(FEATURES, FEATURES, rngs=rngs),
        )
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x: Array, mask: Array) -> Array:
        x += self.dropout(self.attention(self.attention_norm(x), mask=mask))
        return x + self.dropout(self.feed_forward(x))


class SASRec(nnx.Module):
    def __init__(
        self, num_items: int, rngs: nnx.Rngs, length: int = LENGTH, dropout: float = DROPOUT
    ) -> None:
        small = nnx.initializers.normal(0.02)
        self.item = jembed.Embed(
            num_items, FEATURES, padding_id=PADDING, embedding_init=small, rngs=rngs
        )
        self.position = jembed.Embed(length, FEATURES, embedding_init=small, rngs=rngs)
        self.input_norm = nnx.LayerNorm(FEATURES, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.blocks = nnx.List([Block(rngs, dropout) for _ in range(BLOCKS)])
        self.output_norm = nnx.LayerNorm(FEATURES, rngs=rngs)

    def __call__(self, items: np.ndarray, positions: np.ndarray) -> Array:
        """A vector for each item, made from it and from those before it in its own history."""
        columns = jnp.arange(items.shape[1])
        distance = columns[:, None] - columns
        mask = (distance >= 0) & (distance <= positions[:, None, :, None])
        x = self.dropout(self.input_norm(self.item(items) + self.position(positions)))
        for block in self.blocks:
            x = block(x, mask)
        return self.output_norm(x)


def loss_fn(model: SASRec, batch: Batch) -> Array:
    # The negatives are uniform, so their log_q would cancel.
    states = model(batch.items, batch.positions)
    losses = model.item.sampled_softmax_cross_entropy(states, batch.next_items, batch.negatives)
    return losses.mean(where=batch.next_items != PADDING)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: SASRec, optimizer: jembed.Optimizer, batch: Batch) -> Array:
    loss, grads = jembed.value_and_grad(loss_fn)(model, batch)
    optimizer.update(model, grads)
    return loss


def batches(
    histories: list[np.ndarray],
    num_items: int,
    rng: np.random.Generator,
    length: int = LENGTH,
    samples: int = NEGATIVES,
) -> Iterator[Batch]:
    """One epoch. Padding each history to `length` would spend most of the time on padding."""
    shuffled = [histories[user] for user in rng.permutation(len(histories))]
    steps = np.concatenate([np.c_[h[:-1], np.arange(len(h) - 1), h[1:]] for h in shuffled])
    spare = -len(steps) % (ROWS_PER_BATCH * length)
    steps = np.concatenate([steps, np.tile([PADDING, 0, PADDING], (spare, 1))])
    rows = rng.permutation(steps.reshape(-1, length, 3))
    sampler = jembed.NegativeSampler(num_items)
    for batch in rows.reshape(-1, ROWS_PER_BATCH, length, 3):
        items, positions, next_items = np.moveaxis(batch, -1, 0)
        # A history that runs over the end of a row starts anew on the next.
        positions = np.minimum(positions, np.arange(length))
        negatives, _ = sampler.draw(rng, next_items, samples)
        yield Batch(items, positions, next_items, negatives)


def evaluate(model: SASRec, histories: list[np.ndarray], targets: np.ndarray) -> Ranking:
    graph, state = nnx.split(nnx.view(model, deterministic=True))
    items = np.full((len(histories), model.position.embedding.shape[0]), PADDING)
    for row, history in zip(items, histories, strict=True):
        row[: len(history)] = history[-len(row) :]
    parts = np.split(items, range(USERS_AT_ONCE, len(items), USERS_AT_ONCE))
    users = np.concatenate([last_states(graph, state, part) for part in parts])
    return measure_ranking(users, model.item.embedding[...], histories, targets)


@jax.jit(static_argnums=0)
def last_states(graph: nnx.GraphDef[SASRec], state: nnx.State, items: np.ndarray) -> Array:
    model = nnx.merge(graph, state)
    states = model(items, np.broadcast_to(np.arange(items.shape[1]), items.shape))
    last = (items != PADDING).sum(axis=1) - 1
    return states[jnp.arange(len(items)), last]


def add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--length", type=int, default=LENGTH, help="items to look back over (default: %(default)s)")
    add("--negatives", type=int, default=NEGATIVES, help="in a batch (default: %(default)s)")
    add("--dropout", type=float, default=DROPOUT, help="its rate (default: %(default)s)")
    add("--learning-rate", type=float, default=LEARNING_RATE, help="(default: %(default)s)")
    add("--decay", action="store_true", help="lower the learning rate to 0 by the last epoch")


def main() -> None:
    data_help = "a file with a user and their items on each line, or a MovieLens folder"
    options = parse_options(__doc__, data=data_help, epochs=EPOCHS, add_more=add_settings)
    if not min(options.length, options.negatives, options.learning_rate) > 0:
        raise SystemExit("--length, --negatives and --learning-rate must be positive.")
    if not 0 <= options.dropout < 1:
        raise SystemExit(f"--dropout is {options.dropout}, but must be 0 or more, and less than 1.")
    histories = load_histories(options.data)
    num_items = int(np.concatenate(histories).max()) + 1
    test = hold_out_last(histories)
    train, _ = validation = hold_out_last(test[0])
    print(f"{len(histories):,} users, {num_items:,} items")

    model = SASRec(num_items, nnx.Rngs(options.seed), options.length, options.dropout)
    rate = options.learning_rate
    if options.decay:
        steps = math.ceil(sum(len(h) - 1 for h in train) / (ROWS_PER_BATCH * options.length))
        rate = optax.linear_schedule(rate, 0, steps * options.epochs)
    optimizer = jembed.Optimizer(model, optax.adam(rate), sparse=jembed.optim.adam(rate))
    rng = np.random.default_rng(options.seed)
    best_model, best_ndcg, best_epoch = model, -1.0, 0
    for epoch in range(1, options.epochs + 1):
        data = batches(train, num_items, rng, options.length, options.negatives)
        losses = [train_step(model, optimizer, batch) for batch in data]
        ranking = evaluate(model, *validation)
        print(f"epoch {epoch:2}  loss {np.mean(losses):.3f}  validation {ranking}", flush=True)
        if ranking.ndcg_at_10 > best_ndcg:
            # The next step donates the model's arrays, so the best ones must be copied.
            best_model, best_ndcg = jax.tree.map(jnp.copy, model), ranking.ndcg_at_10
            best_epoch = epoch
        elif epoch - best_epoch == PATIENCE:
            break

    held_out = validation if options.validate else test
    ranking, baseline = evaluate(best_model, *held_out), most_popular(*held_out, num_items)
    print(f"\nSASRec        {ranking}  (epoch {best_epoch})\nmost popular  {baseline}")
    if options.json:
        print(json.dumps({**ranking._asdict(), "most_popular": baseline._asdict()}))


if __name__ == "__main__":
    main()
