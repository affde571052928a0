"""A loader's state is that of the last batch that the loop has had, however far prefetch reads."""

import itertools

import grain
import orbax.checkpoint as ocp
import pytest
from offload_models import CACHE_ROWS, batches, make, rows_of, train, train_step

import jembed

STEPS = 9
SMALL = jembed.Offload("dram", cache_rows=CACHE_ROWS)
NUMBERED = [batch | {"number": number} for number, batch in enumerate(batches(STEPS))]


class Records(list):
    def __repr__(self):  # A DataLoader checks its state against this.
        return "Records()"


def dataset():
    return grain.MapDataset.source(NUMBERED).to_iter_dataset(grain.ReadOptions(2, 4))


def data_loader():
    sampler = grain.samplers.IndexSampler(STEPS, grain.sharding.NoSharding(), num_epochs=1)
    return grain.DataLoader(data_source=Records(NUMBERED), sampler=sampler)


def numbers(fed):
    return [batch["number"] for batch in fed]


@pytest.mark.parametrize(
    ("loader", "saved"), [(dataset, "iterator"), (data_loader, "iterator"), (data_loader, "fed")]
)
def test_a_loader_that_is_saved_beside_the_model_resumes_at_the_next_batch(loader, saved, tmp_path):
    def run(last_step):
        (model, optimizer), iterator, seen = make(SMALL), iter(loader()), []
        fed = jembed.prefetch(iterator, model, optimizer)
        item = iterator if saved == "iterator" else fed
        with ocp.CheckpointManager(tmp_path) as manager:
            if done := manager.latest_step() or 0:
                items = {"model": jembed.orbax.Restore(model, optimizer)}
                items["data"] = grain.checkpoint.CheckpointRestore(item)
                manager.restore(done, args=ocp.args.Composite(**items))
            for step, batch in enumerate(fed, done + 1):
                seen.append(batch.pop("number"))
                train_step(model, optimizer, batch)
                if step == last_step:
                    items = {"model": jembed.orbax.Save(model, optimizer)}
                    items["data"] = grain.checkpoint.CheckpointSave(item)
                    manager.save(step, args=ocp.args.Composite(**items))
                    break
        return seen, model

    assert run(4)[0] == [0, 1, 2, 3]
    seen, model = run(None)
    assert seen == [4, 5, 6, 7, 8]
    train(*(whole := make(None)), batches(STEPS))
    assert rows_of(model.item) == rows_of(whole[0].item)


@pytest.mark.parametrize("loader", [dataset, data_loader])
@pytest.mark.parametrize("memory", [None, SMALL], ids=["resident", "offloaded"])
def test_the_state_is_that_of_the_last_batch_yielded(loader, memory):
    fed, alone = jembed.prefetch(loader(), *make(memory)), iter(loader())
    states = [fed.get_state()]
    assert states[0] == alone.get_state()
    for _ in zip(fed, alone, strict=False):
        states.append(fed.get_state())
        assert states[-1] == alone.get_state()
    assert fed.get_state() == states[-1]
    for place in (6, 0):
        fed.set_state(states[place])
        assert next(fed)["number"] == place
    fed.set_state(states[4])
    assert numbers(fed) == [4, 5, 6, 7, 8]


@pytest.mark.parametrize("keeps_the_first", [False, True])
def test_a_break_loses_no_batch(keeps_the_first):
    iterator, both = iter(dataset()), make(SMALL)
    fed = jembed.prefetch(iterator, *both)
    assert [next(fed)["number"] for _ in range(3)] == [0, 1, 2]
    if not keeps_the_first:
        del fed
        assert "get_state" not in vars(iterator)
        assert next(iterator)["number"] == 3
    assert numbers(jembed.prefetch(iterator, *both)) == list(range(4 - keeps_the_first, STEPS))


@pytest.mark.parametrize("iterate", [iter, lambda items: (item for item in items)])
def test_the_next_loop_goes_on_after_a_break_though_the_iterator_has_no_state(iterate):
    iterator, both, seen = iterate(NUMBERED), make(SMALL), []
    for count in (3, 1, 4, 9):
        seen += numbers(itertools.islice(jembed.prefetch(iterator, *both), count))
    assert seen == list(range(STEPS))


@pytest.mark.parametrize("iterate", [iter, lambda items: iter(grain.MapDataset.source(items))])
@pytest.mark.parametrize("keys", [[-1], range(CACHE_ROWS + 1)], ids=["no row", "too many"])
def test_the_next_loop_goes_on_after_a_bad_batch(iterate, keys):
    iterator, both = (
        iterate([*NUMBERED[:2], {"item": jembed.Keys(keys)}, *NUMBERED[2:]]),
        make(SMALL),
    )
    with pytest.raises((IndexError, ValueError)), jembed.prefetch(iterator, *both) as fed:
        numbers(fed)
    assert numbers(jembed.prefetch(iterator, *both)) == list(range(2, STEPS))


def test_the_program_may_move_its_iterator():
    iterator = iter(dataset())
    fed = jembed.prefetch(iterator, *make(SMALL))
    next(fed)
    iterator.set_state({"next_index": 4})
    assert next(fed)["number"] == 4
    ahead = next(iterator)["number"]
    fed.close()
    assert next(iterator)["number"] == ahead + 1


@pytest.mark.parametrize(
    "wrap",
    [
        lambda iterator: (batch for batch in iterator),
        lambda iterator: (next(iterator) for _ in range(STEPS)),
        lambda iterator: itertools.islice(map(dict, iterator), STEPS),
    ],
)
def test_a_loader_behind_a_generator_is_not_read_ahead(wrap):
    iterator = iter(dataset())
    with pytest.warns(jembed.PerformanceWarning, match="reads nothing ahead"):
        fed = jembed.prefetch(wrap(iterator), *make(SMALL))
    assert numbers(itertools.islice(fed, 4)) == [0, 1, 2, 3]
    assert iterator.get_state() == {"next_index": 4}


def test_a_generator_has_no_state():
    fed = jembed.prefetch(batches(2), *make(SMALL))
    with pytest.raises(TypeError, match="generator, which has no get_state"):
        fed.get_state()
