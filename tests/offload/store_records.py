"""Made-up records, for the tests that use a store without a table."""

import numpy as np

from jembed.offload._records import Records
from jembed.offload.stores._client import open_store

WIDTH = 40


def opened(options, name="t", check=lambda manifest: None):
    return open_store(options, name, 0, check)


def made_up(keys, seed=0, lengths=(WIDTH,)):
    rng, keys = np.random.default_rng(seed), np.asarray(keys, np.int64)
    data = rng.integers(0, 3, (keys.size, WIDTH), np.uint8)  # Zeros at the end must survive.
    data[:, 0] += 1
    return Records(keys, data, rng.choice(lengths, keys.size).astype(np.int32))


def as_dict(*blocks):
    pairs = [(int(k), bytes(d[:n])) for b in blocks for k, d, n in zip(*b, strict=True) if n]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def contents(store):
    return as_dict(*store.scan(WIDTH, 100))
