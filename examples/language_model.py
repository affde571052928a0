"""Trains a small transformer to predict the next byte of a text, with three kinds of table to add.

They are hashed n-grams (DeepSeek's Engram), a table for each layer (Gemma 3n), and a product-key
memory (Lample et al., "Large Memory Layers with Product Keys", 2019).
"""

import argparse
import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common.texts import load_text
from flax import nnx
from jax import Array

import jembed

BYTES = 256
FEATURES = 64
LAYERS = 2
SLOPES = (1.0, 0.25)  # one for each head of attention
LENGTH = 64
BATCH = 16
STEPS = 1000
LEARNING_RATE = 5e-3
TABLE_RATE = 5  # times the learning rate, for the added tables
ORDER, HEADS, NGRAM_FEATURES, NGRAM_ROWS = 4, 2, 16, 400_000
PER_LAYER_FEATURES = 32
CHOSEN, KEY_FEATURES, MEMORY_ROWS = 8, 16, 64**2
MOST_WINDOWS = 4096  # to measure on
SMALL = nnx.initializers.normal(0.02)


def rms(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def attend(qkv: Array) -> Array:
    """Causal attention, in which a head prefers near tokens by its slope (ALiBi)."""
    batch, length, _ = qkv.shape
    q, k, v = qkv.reshape(batch, length, 3, len(SLOPES), -1).transpose(2, 0, 3, 1, 4)
    distance = np.arange(length)[:, None] - np.arange(length)
    bias = np.where(distance < 0, -np.inf, -np.multiply.outer(SLOPES, distance))
    weights = nnx.softmax(q @ k.mT / q.shape[-1] ** 0.5 + bias[None].astype(np.float32))
    return (weights @ v).swapaxes(1, 2)


class Ngrams(nnx.Module):
    """Adds the rows of the n-grams that end at a token, as far as they agree with its state."""

    def __init__(self, num_rows: int, rngs: nnx.Rngs) -> None:
        heads = (ORDER - 1) * HEADS
        self.hasher = jembed.NgramHasher(
            BYTES, max_order=ORDER, num_heads=HEADS, base_size=math.ceil(num_rows / heads)
        )
        self.table = jembed.Embed(
            self.hasher.num_rows(0), NGRAM_FEATURES, embedding_init=SMALL, rngs=rngs
        )
        self.key = nnx.Linear(heads * NGRAM_FEATURES, FEATURES, use_bias=False, rngs=rngs)
        self.value = nnx.Linear(heads * NGRAM_FEATURES, FEATURES, use_bias=False, rngs=rngs)

    def __call__(self, x: Array, tokens: Array) -> Array:
        rows = self.table(self.hasher(tokens, 0)).reshape(*tokens.shape, -1)
        score = jnp.sum(rms(x) * rms(self.key(rows)), axis=-1, keepdims=True) / FEATURES**0.5
        gate = nnx.sigmoid(jnp.sign(score) * jnp.sqrt(jnp.maximum(jnp.abs(score), 1e-6)))
        return gate * self.value(rows)


class PerLayer(nnx.Module):
    """Adds this layer's own row for a token, gated by the token's state."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.table = jembed.Embed(BYTES, PER_LAYER_FEATURES, embedding_init=SMALL, rngs=rngs)
        self.gate = nnx.Linear(FEATURES, PER_LAYER_FEATURES, use_bias=False, rngs=rngs)
        self.output = nnx.Linear(PER_LAYER_FEATURES, FEATURES, use_bias=False, rngs=rngs)

    def __call__(self, x: Array, tokens: Array) -> Array:
        return self.output(nnx.gelu(self.gate(rms(x))) * self.table(tokens))


class Memory(nnx.Module):
    """Adds the few rows whose keys are nearest. A row's key is a pair from two short lists."""

    def __init__(self, num_rows: int, rngs: nnx.Rngs) -> None:
        self.side = math.isqrt(num_rows)
        self.query = nnx.LinearGeneral(FEATURES, (2, KEY_FEATURES), rngs=rngs)
        self.keys = nnx.Param(rngs.normal((2, self.side, KEY_FEATURES)) / KEY_FEATURES**0.5)
        self.values = jembed.EmbeddingBag(num_rows, FEATURES, embedding_init=SMALL, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        halves = jnp.einsum("...hf,hkf->h...k", rms(self.query(rms(x))), self.keys[...])
        (first, second), (rows, columns) = jax.lax.top_k(halves, CHOSEN)
        # The best pairs are among the pairs of the best halves.
        pairs = (first[..., :, None] + second[..., None, :]).reshape(*x.shape[:-1], -1)
        scores, best = jax.lax.top_k(pairs, CHOSEN)
        row = jnp.take_along_axis(rows, best // CHOSEN, axis=-1)
        column = jnp.take_along_axis(columns, best % CHOSEN, axis=-1)
        return self.values(row * self.side + column, nnx.softmax(scores))


class Block(nnx.Module):
    def __init__(self, per_layer: bool, rngs: nnx.Rngs) -> None:
        self.qkv = nnx.Linear(FEATURES, 3 * FEATURES, use_bias=False, rngs=rngs)
        self.output = nnx.Linear(FEATURES, FEATURES, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(FEATURES, 4 * FEATURES, rngs=rngs)
        self.down = nnx.Linear(4 * FEATURES, FEATURES, rngs=rngs)
        self.per_layer = PerLayer(rngs) if per_layer else None

    def __call__(self, x: Array, tokens: Array) -> Array:
        x += self.output(attend(self.qkv(rms(x))).reshape(x.shape))
        x += self.down(nnx.relu(self.up(rms(x))))
        return x + self.per_layer(x, tokens) if self.per_layer else x


class LanguageModel(nnx.Module):
    def __init__(
        self, rngs: nnx.Rngs, ngram_rows: int = 0, per_layer: bool = False, memory_rows: int = 0
    ) -> None:
        self.token = jembed.Embed(BYTES, FEATURES, rngs=rngs)
        self.head = nnx.Linear(FEATURES, BYTES, rngs=rngs)
        # The blocks' arrays are stacked, so their tables are one of [LAYERS, rows, width].
        make_blocks = nnx.scan(lambda key: Block(per_layer, nnx.Rngs(key)), in_axes=0, out_axes=0)
        self.blocks = make_blocks(jax.random.split(rngs(), LAYERS))
        self.ngrams = Ngrams(ngram_rows, rngs) if ngram_rows else None
        self.memory = Memory(memory_rows, rngs) if memory_rows else None

    def __call__(self, tokens: Array) -> Array:
        x = self.token(tokens)
        if self.ngrams:
            x += self.ngrams(x, tokens)
        run_blocks = nnx.scan(lambda x, block: block(x, tokens), out_axes=nnx.Carry)
        x = run_blocks(x, self.blocks)
        if self.memory:
            x += self.memory(x)
        return self.head(rms(x))


def loss_fn(model: LanguageModel, windows: np.ndarray) -> Array:
    """Bits per byte. A window has one byte more than the model reads."""
    logits = model(jnp.asarray(windows[:, :-1]))
    nats = optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:])
    return nats.mean() / math.log(2)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: LanguageModel, optimizer: jembed.Optimizer, windows: np.ndarray) -> Array:
    loss, grads = jembed.value_and_grad(loss_fn)(model, windows)
    optimizer.update(model, grads)
    return loss


def schedule(peak: float, steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(0, peak, steps // 20, steps)


def make_optimizer(model: LanguageModel, steps: int) -> jembed.Optimizer:
    rate, table_rate = schedule(LEARNING_RATE, steps), schedule(TABLE_RATE * LEARNING_RATE, steps)
    sparse = {"token": jembed.optim.adam(rate), ...: jembed.optim.adam(table_rate)}
    return jembed.Optimizer(model, optax.adam(rate), sparse=sparse)


def windows_at(text: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return text[starts[:, None] + np.arange(LENGTH + 1)].astype(np.int32)


def evaluate(model: LanguageModel, text: np.ndarray) -> float:
    starts = np.arange(0, len(text) - LENGTH, LENGTH)
    starts = starts[:: math.ceil(len(starts) / MOST_WINDOWS)]
    parts = np.split(starts, range(BATCH, len(starts), BATCH))
    measure = jax.jit(jembed.without_table_copies(loss_fn))
    losses = [measure(model, windows_at(text, part)) for part in parts]
    return float(np.average(losses, weights=[len(part) for part in parts]))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a text file or a folder (default: Python's standard library)")
    add("--ngrams", action="store_true", help="add hashed n-grams")
    add("--ngram-rows", type=int, help=f"about how many rows they have (default: {NGRAM_ROWS})")
    add("--per-layer", action="store_true", help="give each layer a table of its own")
    add("--memory", action="store_true", help="add a product-key memory")
    add("--memory-rows", type=int, help=f"its rows, a square number (default: {MEMORY_ROWS})")
    add("--steps", type=int, default=STEPS, help="batches to train on (default: %(default)s)")
    add("--seed", type=int, default=0, help="of all that is random (default: 0)")
    add("--validate", action="store_true", help="measure on other text, to choose settings")
    add("--json", action="store_true", help="end with the figures as one JSON line")
    options = parser.parse_args()

    def rows_of(flag: str, size_flag: str, rows: int | None, default: int, least: int) -> int:
        if not getattr(options, flag):
            return 0 if rows is None else parser.error(f"{size_flag} needs --{flag}.")
        if rows is not None and not least <= rows <= 2 * 10**9:
            parser.error(f"{size_flag} is {rows}, but must be from {least} to {2 * 10**9}.")
        return rows or default

    options.ngram_rows = rows_of("ngrams", "--ngram-rows", options.ngram_rows, NGRAM_ROWS, 1)
    rows = rows_of("memory", "--memory-rows", options.memory_rows, MEMORY_ROWS, CHOSEN**2)
    if (square := math.isqrt(rows) ** 2) != rows:
        parser.error(f"--memory-rows is {rows}, but must be a square, such as {square}.")
    options.memory_rows = rows
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}, but must be 1 or more.")
    if not 0 <= options.seed < 2**32:
        parser.error(f"--seed is {options.seed}, but must be from 0 to {2**32 - 1}.")
    return options


def main() -> None:
    options = parse_options()
    train, held_out = load_text(options.data, options.validate, least=LENGTH + 1)
    rngs, rng = nnx.Rngs(options.seed), np.random.default_rng(options.seed)
    model = LanguageModel(rngs, options.ngram_rows, options.per_layer, options.memory_rows)
    optimizer = make_optimizer(model, options.steps)
    size = sum(array.size for array in jax.tree.leaves(nnx.state(model, nnx.Param)))
    print(f"{len(train):,} bytes to train on, {len(held_out):,} held out; {size:,} parameters")

    losses = []
    for step in range(1, options.steps + 1):
        starts = rng.integers(len(train) - LENGTH, size=BATCH)
        losses.append(train_step(model, optimizer, windows_at(train, starts)))
        if step % 250 == 0 or step == options.steps:
            print(f"step {step:5}  loss {np.mean(losses):.3f}", flush=True)
            losses.clear()

    bits = evaluate(model, held_out)
    print(f"\nheld-out bits per byte  {bits:.3f}")
    if options.json:
        print(json.dumps({"bits_per_byte": bits, "parameters": size}))


if __name__ == "__main__":
    main()
