"""Trains a film recommender on MovieLens, with sparse gradients.

A user is a bag of the films that they watched last, and a film has a bag of genres. The model
learns to score the film that a user watches next above the others.
"""

import argparse
import json
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax
from common.datasets import PADDING, MovieLens, load_movielens
from common.metrics import measure_ranking, most_popular, recommend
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
PRECISIONS = ("float32", "bfloat16", "float16", "float8", "int8", "int4")


class Batch(NamedTuple):
    watched: jembed.Bags
    next_films: np.ndarray
    next_genres: jembed.Bags
    places: np.ndarray
    """Where in the batch each user's next film first occurs."""
    log_q: tuple[np.ndarray, np.ndarray]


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

    def __call__(
        self, watched: jembed.Bags, films: np.ndarray, genres: jembed.Bags
    ) -> tuple[Array, Array]:
        """A vector for each user and for each film. Their dot product is the film's score."""
        users = self.dropout(self.norm(self.watched(watched)))
        return users, self.film(films) + self.genres(genres)


def loss_fn(model: Recommender, batch: Batch) -> Array:
    # The other users' next films are the negatives. Popular films turn up there more often, which
    # log_q makes up for. A film's vector has two parts, so the batch's vectors serve as the table.
    users, films = model(batch.watched, batch.next_films, batch.next_genres)
    return jembed.sampled_softmax_cross_entropy(
        users, films, batch.places, batch.places, log_q=batch.log_q
    ).mean()


@nnx.jit(donate_argnums=(0, 1))  # Donation lets the tables be updated in place.
def train_step(model: Recommender, optimizer: jembed.Optimizer, batch: Batch) -> Array:
    loss, grads = jembed.value_and_grad(loss_fn)(model, batch)
    optimizer.update(model, grads)
    return loss


vectors_of = jax.jit(Recommender.__call__)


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
    sampler = jembed.NegativeSampler.from_counts(np.bincount(np.concatenate(histories)))
    examples = rng.permutation([(u, t) for u, h in enumerate(histories) for t in range(1, len(h))])
    size = min(BATCH_SIZE, len(examples))
    for start in range(0, len(examples) - size + 1, size):
        chosen = examples[start : start + size].tolist()
        films = np.array([histories[user][time] for user, time in chosen])
        _, firsts, numbers = np.unique(films, return_index=True, return_inverse=True)
        yield Batch(
            watched_bags([histories[user][:time] for user, time in chosen]),
            films,
            jembed.Bags.from_padded(data.genres[films], PADDING),
            firsts[numbers],
            sampler.in_batch(films)[1],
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
    genres = jembed.Bags.from_padded(data.genres, PADDING)
    everything = watched_bags(histories), np.arange(data.num_films), genres
    users, films = vectors_of(model, *everything)
    ranking = measure_ranking(users, films, histories, held_out)
    baseline = most_popular(histories, held_out, data.num_films)
    print(f"\nthis model    {ranking}\nmost popular  {baseline}")

    print()
    precisions = {}
    for precision in options.precisions:
        served = jembed.for_serving(model, dtype=precision)
        size = sum(
            array.nbytes for array in jax.tree.leaves(nnx.state(served, nnx.Not(nnx.RngState)))
        )
        served_users, served_films = vectors_of(served, *everything)
        quality = measure_ranking(served_users, served_films, histories, held_out)
        precisions[precision] = {"bytes": size, **quality._asdict()}
        print(f"as {precision:10} {quality}  {size / 1e6:.2f} MB")

    for history, best in zip(histories[:3], recommend(users, films, histories, 10), strict=False):
        print("\nAfter", "; ".join(data.titles[film] for film in history[-2:]))
        for film in best[best >= 0][:3]:
            print("  try", data.titles[film])
    if options.json:
        others = {"most_popular": baseline._asdict(), "precisions": precisions}
        print(json.dumps({**ranking._asdict(), **others}))


if __name__ == "__main__":
    main()
