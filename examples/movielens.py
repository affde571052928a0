"""Trains a film recommender on MovieLens, with sparse gradients.

A user is a bag of the films that they watched last, and a film has a bag of genres. The model
learns to score the film that a user watches next above the others.
"""

import argparse
import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common.datasets import PADDING, MovieLens, load_movielens
from common.metrics import measure_ranking, most_popular
from common.options import parse_options
from common.splits import hold_out_last
from flax import nnx
from jax import Array

import jembed

FEATURES = 64
BAG_SIZE = 30
RECENCY = 0.9
BATCH_SIZE = 512
DROPOUT = 0.3
LEARNING_RATE = 0.05
EPOCHS = 3
PRECISIONS = ("float32", "bfloat16", "float16", "int8", "int4")


class Batch(NamedTuple):
    watched: jembed.Bags
    next_films: np.ndarray
    next_genres: jembed.Bags
    log_popularity: np.ndarray


class Recommender(nnx.Module):
    def __init__(self, num_films: int, num_genres: int, rngs: nnx.Rngs) -> None:
        small = nnx.initializers.normal(0.02)
        self.watched = jembed.EmbeddingBag(
            num_films, FEATURES, mode="sqrtn", embedding_init=small, rngs=rngs
        )
        self.film = jembed.Embed(num_films, FEATURES, embedding_init=small, rngs=rngs)
        self.genres = jembed.EmbeddingBag(
            num_genres, FEATURES, mode="mean", embedding_init=small, rngs=rngs
        )
        self.norm = nnx.LayerNorm(FEATURES, rngs=rngs)
        self.dropout = nnx.Dropout(DROPOUT, rngs=rngs)

    def __call__(self, watched: jembed.Bags, films: np.ndarray, genres: jembed.Bags) -> Array:
        """A score for each user and each film."""
        users = self.dropout(self.norm(self.watched(watched)))
        return users @ (self.film(films) + self.genres(genres)).T


def loss_fn(model: Recommender, batch: Batch) -> Array:
    # The other users' next films are the negatives. Popular films turn up there more often, which
    # the subtraction makes up for.
    scores = model(batch.watched, batch.next_films, batch.next_genres) - batch.log_popularity
    return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(scores))).mean()


@nnx.jit(donate_argnums=(0, 1))  # Donation lets the tables be updated in place.
def train_step(model: Recommender, optimizer: jembed.Optimizer, batch: Batch) -> Array:
    loss, grads = jembed.value_and_grad(loss_fn)(model, batch)
    optimizer.update(model, grads)
    return loss


@jax.jit
def scores_of(model: Recommender, *inputs: Any) -> Array:
    return model(*inputs)


def watched_bags(histories: list[np.ndarray]) -> jembed.Bags:
    """Each history's last films. The longer ago a film was watched, the less it weighs."""
    latest_first = [history[::-1][:BAG_SIZE] for history in histories]
    weights = [RECENCY**age for age in range(BAG_SIZE)]
    return jembed.Bags.from_lists(
        latest_first,
        weights=[weights[: len(films)] for films in latest_first],
        capacity=len(histories) * BAG_SIZE,  # One shape for all batches, so one compilation.
    )


def batches(
    data: MovieLens, histories: list[np.ndarray], rng: np.random.Generator
) -> Iterator[Batch]:
    """One epoch: every film of every history, with the films before it."""
    popularity = np.bincount(np.concatenate(histories))
    examples = rng.permutation([(u, t) for u, h in enumerate(histories) for t in range(1, len(h))])
    size = min(BATCH_SIZE, len(examples))
    for start in range(0, len(examples) - size + 1, size):
        chosen = examples[start : start + size].tolist()
        films = np.array([histories[user][time] for user, time in chosen])
        yield Batch(
            watched_bags([histories[user][:time] for user, time in chosen]),
            films,
            jembed.Bags.from_padded(data.genres[films], PADDING),
            np.log(popularity[films]),
        )


def add_precisions(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precisions",
        nargs="*",
        choices=PRECISIONS,
        default=PRECISIONS,
        help="at which to measure the frozen model too (default: all)",
    )


def main() -> None:
    options = parse_options(
        __doc__, data="a MovieLens folder", epochs=EPOCHS, add_more=add_precisions
    )
    data = load_movielens(options.data)
    histories, held_out = hold_out_last(data.histories)
    if options.validate:
        histories, held_out = hold_out_last(histories)
    print(f"{len(data.ratings):,} ratings, {len(histories):,} users, {data.num_films:,} films")

    model = Recommender(data.num_films, data.num_genres, nnx.Rngs(options.seed))
    rule = jembed.optim.rowwise_adagrad(LEARNING_RATE)
    optimizer = jembed.Optimizer(model, optax.adam(1e-3), sparse=rule)
    rng = np.random.default_rng(options.seed)
    for epoch in range(1, options.epochs + 1):
        losses = [train_step(model, optimizer, batch) for batch in batches(data, histories, rng)]
        print(f"epoch {epoch}/{options.epochs}  loss {np.mean(losses):.3f}", flush=True)

    model.eval()
    films, genres = np.arange(data.num_films), jembed.Bags.from_padded(data.genres, PADDING)

    def score(model: Recommender, some_histories: list[np.ndarray]) -> Array:
        return scores_of(model, watched_bags(some_histories), films, genres)

    ranking = measure_ranking(functools.partial(score, model), histories, held_out)
    baseline = most_popular(histories, held_out, data.num_films)
    print(f"\nthis model    {ranking}\nmost popular  {baseline}")

    print()
    precisions = {}
    for precision in options.precisions:
        served = jembed.for_serving(model, dtype=precision)
        size = sum(
            array.nbytes for array in jax.tree.leaves(nnx.state(served, nnx.Not(nnx.RngState)))
        )
        quality = measure_ranking(functools.partial(score, served), histories, held_out)
        precisions[precision] = {"bytes": size, **quality._asdict()}
        print(f"as {precision:10} {quality}  {size / 1e6:.2f} MB")

    for history in histories[:3]:
        best_first = np.argsort(-score(model, [history])[0])
        unseen = best_first[~np.isin(best_first, history)]
        print("\nAfter", "; ".join(data.titles[film] for film in history[-2:]))
        for film in unseen[:3]:
            print("  try", data.titles[film])
    if options.json:
        others = {"most_popular": baseline._asdict(), "precisions": precisions}
        print(json.dumps({**ranking._asdict(), **others}))


if __name__ == "__main__":
    main()
