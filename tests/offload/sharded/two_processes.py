"""Trains a sharded virtual table, alone or as one of two processes, and prints what it stores."""

import itertools
import json
import shutil
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

STEPS = 12


def run(devices, folder, index=0, count=1):
    from offload_models import BAGS, batches, make, predict, rows_of, train_step

    import jembed
    from jembed.sharding import RowWise, shard_batch

    def own_part(source):
        for step, batch in enumerate(source):
            time.sleep(0.05 * (count > 1 and step % 3 == index))
            keys, first, end = batch["item"], index * BAGS // count, (index + 1) * BAGS // count
            offsets = keys.offsets[first : end + 1]
            own = jembed.Keys(keys.keys[offsets[0] : offsets[-1]], offsets - offsets[0])
            yield {"item": own, "label": batch["label"][first:end]}

    mesh, keys = jax.sharding.Mesh(devices, ("x",)), (np.arange(400) - 9) * (2**40 + 1)
    limits = {"cache_rows": 64, "dram_bytes": 6000, "admit_after": 2, "max_keys": 24}
    memory = jembed.Offload("dram_ssd", path=folder, **limits)
    placed = {"sharding": RowWise("x")}
    with jax.set_mesh(mesh):
        model, optimizer = make(memory, rows=None, placed=placed)
        model.item.write(keys[:2], np.ones((2, 6)))
        losses = []
        fed = jembed.prefetch(own_part(batches(STEPS, keys=keys)), model, optimizer)
        for step, batch in enumerate(fed):
            losses.append(
                float(train_step(model, optimizer, shard_batch(batch, mesh, capacity=16)))
            )
            if step == 6:
                evicted = model.item.evict(unseen_for=4)
                for other in jembed.prefetch(own_part(batches(2, 1, keys)), model, train=False):
                    losses.append(
                        float(predict(model, shard_batch(other, mesh, capacity=16)).sum())
                    )
        counts = [model.item.num_keys, model.item.delete(keys[:9]), model.item.num_keys]
        rows = np.asarray(model.item.read(keys)).tolist()
        if count > 1:
            uneven = itertools.islice(own_part(batches(2, keys=keys)), index + 1)
            try:
                list(jembed.prefetch(uneven, model, train=False))
                sys.exit("uneven numbers of batches went unnoticed")
            except ValueError as error:
                assert "different numbers of batches" in str(error)
        stored = sorted(rows_of(model.item))
        model.item.close()
        if count > 1:
            if index == 1:
                (part,) = Path(folder).glob("*@1")
                shutil.rmtree(part)
            for _ in range(2):  # The first attempt must not make the part anew.
                with pytest.raises(jembed.StoreError, match="part of process 1 is gone"):
                    make(memory, rows=None, placed=placed)
    return {"losses": losses, "evicted": evicted, "rows": rows, "stored": stored, "counts": counts}


if __name__ == "__main__":
    port, index, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    jax.config.update("jax_disable_most_optimizations", True)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    print(json.dumps(run(jax.devices(), folder, index, 2)))
