"""The MovieLens example's steps, on its real ratings, on the GPU's kernels and on the CPU's."""

import itertools
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import nnx

import jembed

STEPS = 20

pytestmark = [pytest.mark.gpu, pytest.mark.standard_promotion]


def test_losses_and_rows_agree_with_the_cpus_kernels(simulator, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.setattr(simulator, "seeds", ())  # Other tests repeat these kernels' launches.
    import movielens

    data = movielens.load_movielens(None)
    histories, _ = movielens.hold_out_last(data.histories)
    stream = movielens.batches(data, histories, np.random.default_rng(0))
    batches = list(itertools.islice(stream, STEPS))

    def train(implementation):
        model = movielens.Recommender(data.num_films, data.num_genres, nnx.Rngs(0))
        tables = model.watched, model.film, model.genres
        for table in tables:
            table.placement = jembed.Placement(implementation=implementation)
        rule = jembed.optim.rowwise_adagrad(movielens.LEARNING_RATE)
        optimizer = jembed.Optimizer(model, optax.adam(1e-3), sparse=rule)
        simulator.launches.clear()
        losses = np.array([movielens.train_step(model, optimizer, b) for b in batches])
        updates = sum(each.kernel.name == "jembed_update" for each in simulator.launches)
        return losses, np.concatenate([table.embedding[...] for table in tables]), updates

    (expected_losses, expected_rows, on_the_cpu), (losses, rows, updates) = map(
        train, ("native", "pallas")
    )
    print(
        f"\n{STEPS} steps on {len(data.ratings):,} ratings take the loss from {losses[0]:.4f} to"
        f" {losses[-1]:.4f}. Losses differ by {np.abs(losses - expected_losses).max():.1e} at most,"
        f" and rows by {np.abs(rows - expected_rows).max():.1e}."
    )
    assert (on_the_cpu, updates) == (0, 3 * STEPS) and losses[-1] < losses[0]
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-5)
    np.testing.assert_allclose(rows, expected_rows, atol=1e-4)
