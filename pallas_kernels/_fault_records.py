"""Leaves records that XLA has written in the host's fault log."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jembed._core._fault_log import RECORD_WORDS
from jembed._core._host_reports import FaultRecord
from jembed.pallas_kernels._launch import Task, launch
from jembed.pallas_kernels._team import Ref, Team
from jembed.pallas_kernels._tiling import THREAD


def write_records(records: Sequence[FaultRecord], interpret: bool = False) -> Array:
    """Writes those whose first word is not 0. The int32 zero that it returns must be used."""
    readers = [reader for reader, _ in records]

    def kernel(team: Team, index: Array, all_words: Ref, zeros: Ref) -> None:
        words = [team.read(all_words, index * RECORD_WORDS + i) for i in range(RECORD_WORDS)]
        for turn, reader in enumerate(readers):
            pl.when((index == turn) & (words[0] != 0))(
                functools.partial(team.write_record, reader, words)
            )
        team.write(zeros, index, index * 0)

    words = jnp.stack([jnp.asarray(word, np.int32) for _, record in records for word in record])
    zeros = jax.ShapeDtypeStruct((len(records),), np.int32)
    task = Task(kernel, words, zeros, len(records), THREAD, readers=readers)
    return launch([task], name="jembed_post", interpret=interpret)[0][0]
