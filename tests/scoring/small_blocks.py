"""Makes a table of a few hundred rows take many blocks, rounds and steps."""

import jax
import pytest

from jembed._kinds import _streamed_top_k
from jembed._scoring import _blocked_loss, _local_rows, _search


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_local_rows, "_FEWEST_ROWS_PER_BLOCK", 24)
        patch.setattr(_local_rows, "scores_per_block", lambda: 1)
        patch.setattr(_blocked_loss, "_MOST_QUERIES_PER_TILE", 3)
        patch.setattr(_search, "scores_per_block", lambda: 400)
        patch.setattr(_search, "_MAXIMA_PER_ROUND", 100)
        patch.setattr(_search, "_EXCLUSIONS_AT_ONCE", 4)
        patch.setattr(_streamed_top_k, "_VALUES_PER_BLOCK", 256)
        jax.clear_caches()
        yield
