"""Trains DLRM with DCN-v2's cross layers to predict a click, or a rating of 4 or more.

The model is from Naumov et al., "Deep Learning Recommendation Model" (2019), and the cross layers
from Wang et al., "DCN V2" (2020). On MovieLens, a genre of each of the user's latest films is
pooled with a learned weight for each position.
"""

import itertools
import json
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import require
from common.clicks import HISTORY_LENGTH, Rows, load_clicks
from common.datasets import PADDING
from common.options import parse_options
from flax import nnx
from jax import Array

import jembed

require("metrax")
import metrax  # noqa: E402

FEATURES = 16
CROSS_LAYERS = 2
CROSS_RANK = 32
BATCH_SIZE = 256
DENSE_LEARNING_RATE = 1e-3
TABLE_LEARNING_RATE = 0.02
EPOCHS = 2
AUC_THRESHOLDS = 1000


class Batch(NamedTuple):
    numbers: np.ndarray
    packed_ids: jembed.PackedFeatures
    labels: np.ndarray


def mlp(*widths: int, rngs: nnx.Rngs) -> nnx.Sequential:
    layers: list[Callable] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nnx.Linear(inputs, outputs, rngs=rngs), nnx.relu]
    return nnx.Sequential(*layers)


class CrossLayer(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.down = nnx.Linear(width, CROSS_RANK, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(CROSS_RANK, width, rngs=rngs)

    def __call__(self, first: Array, x: Array) -> Array:
        return first * self.up(self.down(x)) + x


def make_tables(sizes: dict[str, int]) -> dict[str, jembed.Table]:
    small = nnx.initializers.normal(0.01)
    return {
        name: jembed.Table(size, FEATURES, embedding_init=small, padding_id=PADDING)
        for name, size in sizes.items()
    }


class DLRM(nnx.Module):
    def __init__(self, num_numbers: int, tables: dict[str, jembed.Table], rngs: nnx.Rngs) -> None:
        width = (1 + len(tables)) * FEATURES
        self.embeddings = jembed.EmbeddingCollection(tables, rngs=rngs)
        self.bottom = mlp(num_numbers, 64, FEATURES, rngs=rngs)
        self.cross_layers = nnx.List([CrossLayer(width, rngs) for _ in range(CROSS_LAYERS)])
        self.top = mlp(width, 128, 64, rngs=rngs)
        self.logit = nnx.Linear(64, 1, rngs=rngs)
        self.position_weights = nnx.Param(jnp.full(HISTORY_LENGTH, 1 / HISTORY_LENGTH))

    def __call__(self, batch: Batch) -> Array:
        features = batch.packed_ids
        if "history" in features:
            history = features["history"]
            weights = jembed.index_select(self.position_weights[...], history.positions)
            features |= {"history": history.with_weights(weights)}
        pooled = self.embeddings(features, concat=True)
        x = first = jnp.concatenate([self.bottom(batch.numbers), pooled], axis=1)
        for layer in self.cross_layers:
            x = layer(first, x)
        return self.logit(self.top(x))[:, 0]


def make_batch(model: DLRM, rows: Rows) -> Batch:
    # Packed, all the features reach the step as a few arrays, and share one kernel call.
    return Batch(rows.numbers, model.embeddings.pack(rows.features()), rows.labels)


def loss_fn(model: DLRM, batch: Batch) -> Array:
    return optax.sigmoid_binary_cross_entropy(model(batch), batch.labels).mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: DLRM, optimizer: jembed.Optimizer, batch: Batch) -> Array:
    loss, grads = jembed.value_and_grad(loss_fn)(model, batch)
    optimizer.update(model, grads)
    return loss


# Unlike nnx.jit, jax.jit does not copy the tables of a model that it only reads.
@jax.jit
def measure(model: DLRM, batch: Batch, is_real: Array | None = None) -> tuple:
    logits, weights = model(batch), None if is_real is None else is_real.astype(np.float32)
    losses = optax.sigmoid_binary_cross_entropy(logits, batch.labels)
    return (
        metrax.AUCROC.from_model_output(nnx.sigmoid(logits), batch.labels, weights, AUC_THRESHOLDS),
        metrax.Average.from_model_output(losses, weights),
    )


def evaluate(model: DLRM, batches: Iterable[tuple]) -> tuple[float, float]:
    """The AUC and the log loss. Each batch adds to a few counts, so no prediction is kept."""
    area, log_loss = metrax.AUCROC.empty(), metrax.Average.empty()
    for batch in batches:
        own_area, own_loss = jax.device_get(measure(model, *batch))
        area, log_loss = area.merge(own_area), log_loss.merge(own_loss)
    return float(area.compute()), float(log_loss.compute())


def main() -> None:
    data_help = "a file in Criteo's format, or a MovieLens folder"
    options = parse_options(__doc__, data=data_help, epochs=EPOCHS)
    train, held_out, table_sizes = load_clicks(options.data, options.validate)
    num_rows = len(train.labels)
    print(f"{num_rows:,} training rows, {len(held_out.labels):,} held out")
    print(f"{len(table_sizes)} tables with {sum(table_sizes.values()):,} rows")

    batch_size = min(BATCH_SIZE, num_rows)
    steps = num_rows // batch_size
    total_steps = options.epochs * steps
    model = DLRM(train.numbers.shape[1], make_tables(table_sizes), nnx.Rngs(options.seed))
    optimizer = jembed.Optimizer(
        model,
        optax.adam(optax.cosine_decay_schedule(DENSE_LEARNING_RATE, total_steps)),
        sparse=jembed.optim.rowwise_adagrad(TABLE_LEARNING_RATE),
    )
    rng = np.random.default_rng(options.seed)
    for epoch in range(1, options.epochs + 1):
        order = rng.permutation(num_rows)[: steps * batch_size].reshape(steps, batch_size)
        losses = [train_step(model, optimizer, make_batch(model, train.take(i))) for i in order]
        print(f"epoch {epoch}/{options.epochs}  loss {np.mean(losses):.4f}", flush=True)

    parts = (slice(i, i + BATCH_SIZE) for i in range(0, len(held_out.labels), BATCH_SIZE))
    area, log_loss = evaluate(model, ((make_batch(model, held_out.take(i)),) for i in parts))
    print(f"\nAUC {area:.4f}  log loss {log_loss:.4f}")
    if "history" in table_sizes:
        print("weights of the latest films:", *map("{:.3f}".format, model.position_weights[...]))
    if options.json:
        print(json.dumps({"auc": area, "log_loss": log_loss}))


if __name__ == "__main__":
    main()
