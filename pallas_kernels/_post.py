"""Leaves letters that XLA has written in the host's mailbox."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jembed._core._host_reports import Letter
from jembed._core._mailbox import LETTER_WORDS
from jembed.pallas_kernels._launch import Crew, launch
from jembed.pallas_kernels._team import Ref, Team
from jembed.pallas_kernels._tiling import THREAD


def post_letters(letters: Sequence[Letter], interpret: bool = False) -> Array:
    """Posts those whose first word is not 0. The int32 zero that it returns must be used."""
    readers = [reader for reader, _ in letters]

    def kernel(team: Team, index: Array, all_words: Ref, zeros: Ref) -> None:
        words = [team.read(all_words, index * LETTER_WORDS + i) for i in range(LETTER_WORDS)]
        for turn, reader in enumerate(readers):
            pl.when((index == turn) & (words[0] != 0))(functools.partial(team.post, reader, words))
        team.write(zeros, index, index * 0)

    words = jnp.stack([jnp.asarray(word, np.int32) for _, letter in letters for word in letter])
    zeros = jax.ShapeDtypeStruct((len(letters),), np.int32)
    crew = Crew(kernel, words, zeros, len(letters), THREAD, readers=readers)
    return launch([crew], name="jembed_post", interpret=interpret)[0][0]
