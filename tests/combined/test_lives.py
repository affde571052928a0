"""A model's whole life, with its events in any order, against a dict of rows."""

import concurrent.futures
import copy
import dataclasses
import itertools
import uuid
import warnings

import hypothesis
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from offload_support import server  # noqa: F401

import jembed
from jembed.storage._inspection import inspect

import reference
from support import f64, normal

ROWS, WIDTH, CACHE_ROWS, RATE, INITIAL_VALUE = 12, 4, 5, 0.25, 0.5
INITIAL_ROWS = 2 + normal(ROWS, WIDTH)
SETTINGS = {"sgd": {}, "momentum": {}, "adagrad": {"eps": 1.0}, "adam": {"eps": 1.0}}
RULES = {name: getattr(jembed.optim, name)(RATE, **own) for name, own in SETTINGS.items()}
# A virtual table's keys are strings, in the order of their hashes.
STRINGS = sorted(map(str, range(ROWS)), key=lambda each: jembed.Keys.from_strings([each]).keys[0])
KEYS = jembed.Keys.from_strings(STRINGS).keys
TX = optax.sgd(RATE)
LASTING = ("ssd", "dram_ssd", "ps")
MAPPED = jembed.Placement(memory="pinned_host", cache_rows=3, implementation="pallas")

tiers = st.sampled_from(["device", "dram", "whole", *LASTING, "mapped", "indexed"])
rules = st.sampled_from(list(RULES))
two_bags = st.lists(st.lists(st.integers(0, ROWS - 1), max_size=2), min_size=2, max_size=2)
seeds = st.integers(0, 99)


@dataclasses.dataclass
class Expected:
    """What a table and its optimizer should hold. The dicts are by id."""

    rows: dict
    rule: str
    states: dict = dataclasses.field(default_factory=dict)
    steps: int = 0
    batches: int = 0
    counts: dict = dataclasses.field(default_factory=dict)
    last_seen: dict = dataclasses.field(default_factory=dict)

    def pooled(self, bags):
        zero = np.zeros(WIDTH)
        return np.array([sum((self.rows.get(i, zero) for i in bag), zero) for bag in bags])

    def train(self, bags, cotangent):
        self.steps, self.batches = self.steps + 1, self.batches + 1
        for i in set(itertools.chain(*bags)):
            gradient = sum(
                bag.count(i) * f64(own) for bag, own in zip(bags, cotangent, strict=True)
            )
            arguments = self.rows[i], gradient, self.states.setdefault(i, {}), self.steps, RATE
            self.rows[i] = getattr(reference, self.rule)(*arguments, **SETTINGS[self.rule])
            self.counts[i] = self.counts.get(i, 0) + sum(bag.count(i) for bag in bags)
            self.last_seen[i] = self.batches

    def forget(self, i):
        for each in (self.rows, self.states, self.counts, self.last_seen):
            each.pop(i, None)


class Life(RuleBasedStateMachine):
    def __init__(self, folder, url, threads, may_interpret, may_export):
        super().__init__()
        self.folder, self.url, self.threads = folder, url, threads
        self.may_interpret, self.may_export = may_interpret, may_export
        self.model = self.saved = self.served = self.server = None

    def new_path(self):
        return self.folder / uuid.uuid4().hex

    def keys_of(self, ids):
        ids = np.asarray(ids, np.int64)
        return KEYS[ids] if self.is_virtual else ids

    def batch_of(self, bags):
        if self.is_virtual:
            return jembed.Keys.from_strings([[STRINGS[i] for i in bag] for bag in bags], 4)
        return jembed.Keys.from_lists([self.keys_of(bag) for bag in bags], capacity=4)

    def new_memory(self, tier):
        self.is_mapped = tier == "mapped" and self.may_interpret and not self.is_virtual
        if tier in ("device", "mapped") and not self.is_virtual:
            return None
        places = {
            "ssd": {"path": self.new_path()},
            "dram_ssd": {"path": self.new_path(), "dram_bytes": 300},
            "ps": {"url": self.url, "prefix": uuid.uuid4().hex},
        }
        backend = tier if tier in places else "dram"
        cache_rows = ROWS if tier == "whole" else CACHE_ROWS
        index = "device" if tier == "indexed" else "host"
        options = {"max_keys": self.max_keys, "index": index, **places.get(tier, {})}
        return jembed.Offload(backend, cache_rows=cache_rows, **options)

    def make_model(self):
        first = nnx.initializers.constant(INITIAL_VALUE) if self.is_virtual else INITIAL_ROWS
        placement = MAPPED if self.is_mapped else jembed.Placement(memory=self.memory)
        size, rngs = None if self.is_virtual else ROWS, nnx.Rngs(0)
        return jembed.EmbeddingBag(
            size, WIDTH, embedding_init=first, placement=placement, rngs=rngs
        )

    def start(self, expected):
        self.expected, self.model = expected, self.make_model()
        self.optimizer = jembed.Optimizer(self.model, TX, sparse=RULES[expected.rule])
        self.has_trained = False
        self.former = None  # The rule and the state that a store keeps until a new rule trains.

    def stored(self):
        rule, states = self.former or (self.expected.rule, self.expected.states)
        return copy.deepcopy(dataclasses.replace(self.expected, rule=rule, states=states, steps=0))

    def is_lasting(self):
        return self.memory is not None and self.memory.backend.name.lower() in LASTING

    @initialize(
        is_virtual=st.booleans(), tier=tiers, name=rules, max_keys=st.sampled_from([None, 4])
    )
    def make(self, is_virtual, tier, name, max_keys):
        self.is_virtual, self.max_keys = is_virtual, max_keys if is_virtual else None
        self.memory = self.new_memory(tier)
        self.start(Expected({} if is_virtual else dict(enumerate(f64(INITIAL_ROWS))), name))
        self.flushed = self.stored()

    def teardown(self):
        if self.model is not None:
            self.model.close(flush=False)

    @invariant()
    def has_the_expected_rows(self):
        self.assert_has_rows(self.model, self.expected.rows)

    def assert_has_rows(self, table, rows, tolerance=1e-4):
        keys, zero = self.keys_of(range(ROWS)), np.zeros(WIDTH)
        assert table.contains(keys).tolist() == [i in rows for i in range(ROWS)]
        assert table.num_keys == len(rows)
        expected = [rows.get(i, zero) for i in range(ROWS)]
        np.testing.assert_allclose(f64(table.read(keys)), expected, tolerance, tolerance)

    @rule(batches=st.lists(two_bags, min_size=1, max_size=3), seed=seeds)
    def train(self, batches, seed):
        cotangent, expected = normal(2, WIDTH, seed=seed), self.expected
        fed = jembed.prefetch(map(self.batch_of, batches), self.model, self.optimizer)
        for bags, batch in zip(batches, fed, strict=True):
            self.make_room_for(set(itertools.chain(*bags)))
            for i in itertools.chain(*bags):
                expected.rows.setdefault(i, np.full(WIDTH, INITIAL_VALUE))
            loss = lambda model, batch=batch: (model(batch) * cotangent).sum()
            value, grads = jembed.value_and_grad(loss)(self.model)
            np.testing.assert_allclose(value, (expected.pooled(bags) * cotangent).sum(), 1e-4, 1e-3)
            self.optimizer.update(self.model, grads)
            expected.train(bags, cotangent)
        self.has_trained, self.former = True, None

    @rule(bags=two_bags, on_a_thread=st.booleans())
    def evaluate(self, bags, on_a_thread):
        def look_up():
            return self.model(next(jembed.prefetch([self.batch_of(bags)], self.model, train=False)))

        rows = self.threads.submit(look_up).result() if on_a_thread else look_up()
        np.testing.assert_allclose(rows, self.expected.pooled(bags), 1e-4, 1e-4)

    @rule(ids=st.lists(st.integers(0, ROWS - 1), min_size=2, max_size=2), seed=seeds)
    def write(self, ids, seed):
        rows = 2 + normal(2, WIDTH, seed=seed)
        self.model.write(self.keys_of(ids), rows)
        self.make_room_for(set(ids))
        for i, row in zip(ids, f64(rows), strict=True):
            self.expected.rows[i] = row
            self.expected.last_seen.setdefault(i, self.expected.batches)

    @precondition(lambda self: self.is_virtual)
    @rule(limit=st.sampled_from(["unseen_for", "seen_fewer_than", "norm_below"]))
    def evict(self, limit):
        expected = self.expected
        goes = {
            "unseen_for": lambda i: expected.batches - expected.last_seen[i] >= 2,
            "seen_fewer_than": lambda i: expected.counts.get(i, 0) < 2,
            "norm_below": lambda i: np.linalg.norm(expected.rows[i]) < 2,
        }
        gone = list(filter(goes[limit], expected.rows))
        assert self.model.evict(**{limit: 2}) == len(gone)
        self.forget(gone)

    def forget(self, ids):
        for i in ids:
            self.expected.forget(i)
            if self.former:
                self.former[1].pop(i, None)

    def make_room_for(self, ids):
        expected = self.expected
        if self.max_keys and (excess := len(expected.rows.keys() | ids) - self.max_keys) > 0:
            staleness = lambda i: (expected.last_seen[i], expected.counts.get(i, 0), i)
            self.forget(sorted(expected.rows.keys() - ids, key=staleness)[:excess])

    @precondition(lambda self: self.is_virtual)
    @rule(ids=st.lists(st.integers(0, ROWS - 1), max_size=4))
    def delete(self, ids):
        assert self.model.delete(self.keys_of(ids)) == len(self.expected.rows.keys() & ids)
        self.forget(ids)

    @precondition(lambda self: self.memory is not None)
    @rule()
    def flush(self):
        assert self.model.flush().batches == self.expected.batches
        self.flushed = self.stored()

    @precondition(is_lasting)
    @rule(flush=st.booleans())
    def reopen(self, flush):
        if flush := flush or self.memory.url is not None:  # A server keeps more than was flushed.
            self.flushed = self.stored()
        self.model.close(flush=flush)
        with warnings.catch_warnings():
            warnings.simplefilter("error" if flush else "ignore", jembed.RecoveryWarning)
            self.start(copy.deepcopy(self.flushed))

    @rule(name=rules)
    def new_optimizer(self, name):
        expected = self.expected
        if self.memory is not None and not self.has_trained:
            name = expected.rule  # It is the first, so it goes on from what the store has.
        else:
            self.former = self.former or (expected.rule, expected.states)
            expected.rule, expected.states = name, {}
        self.optimizer, expected.steps = jembed.Optimizer(self.model, TX, sparse=RULES[name]), 0

    @rule(background=st.booleans(), is_managed=st.booleans())
    def save(self, background, is_managed):
        path = self.new_path()
        if is_managed:
            options = ocp.CheckpointManagerOptions(enable_async_checkpointing=background)
            with ocp.CheckpointManager(path, options=options) as manager:
                manager.save(1, args=jembed.orbax.Save(self.model, self.optimizer))
            path /= "1/default"
        else:
            jembed.save(path, self.model, self.optimizer, background=background).wait()
        self.saved = path, copy.deepcopy(self.expected)
        (facts,) = inspect(str(path), verify=True)
        assert facts["verified"] and facts["tables"]["embedding"]["rows"] == len(self.expected.rows)

    def restore_into(self, path, *objects):
        if path.name != "default":
            return jembed.restore(path, *objects)
        with ocp.CheckpointManager(path.parents[1]) as manager:
            manager.restore(1, args=jembed.orbax.Restore(*objects))

    @precondition(lambda self: self.saved)
    @rule(tier=tiers, name=rules)
    def warm_start(self, tier, name):
        path, saved = self.saved[0], copy.deepcopy(self.saved[1])
        is_same = saved.rule == name
        self.model.close(flush=False)
        self.memory = self.new_memory(tier)
        self.start(saved if is_same else dataclasses.replace(saved, rule=name, states={}, steps=0))
        report = jembed.warm_start(path, self.model, self.optimizer)
        assert ("starts afresh" in str(report)) != is_same
        self.has_trained = is_same
        if self.memory is not None:
            self.expected.batches = self.model.last_flush.batches
        self.flushed = self.stored()

    @precondition(lambda self: self.saved)
    @rule(tier=st.none() | tiers, with_optimizer=st.booleans())
    def restore(self, tier, with_optimizer):
        """Into the same model if there is no `tier`."""
        path, saved = self.saved[0], copy.deepcopy(self.saved[1])
        if tier is not None:
            self.model.close(flush=False)
            self.memory = self.new_memory(tier)
            self.start(Expected({}, saved.rule))
        now = self.expected
        if with_optimizer and now.rule == saved.rule:
            self.restore_into(path, self.model, self.optimizer)
            self.has_trained, self.former = True, None
        else:
            jembed.restore(path, self.model)
            kept = lambda states: {i: states[i] for i in states.keys() & saved.rows.keys()}
            saved.rule, saved.steps = now.rule, now.steps
            saved.states = kept(now.states) if self.has_trained else {}
            self.former = self.former and (self.former[0], kept(self.former[1]))
        self.expected = saved
        if self.memory is not None:  # A resident table does not count batches.
            saved.batches = self.model.last_flush.batches
        self.flushed = self.stored()

    @precondition(lambda self: self.saved)
    @rule(dtype=st.sampled_from([None, "bfloat16", "int8"]))
    def serve(self, dtype):
        (path, saved), self.tolerance = self.saved, 0.03 if dtype else 1e-4
        self.served = jembed.for_serving(nnx.eval_shape(self.make_model), dtype=dtype)
        self.restore_into(path, self.served)
        self.chain, self.unapplied, self.served_rows = [path], [], saved.rows
        self.start_server("mapped" if dtype else None)

    def start_server(self, memory):
        if self.may_export:
            path, example = self.new_path(), self.batch_of([[0], [1]])
            jembed.export(path, lambda model, bags: model(bags), self.served, example, pad=False)
            self.server = jembed.Server(path, memory, device="cpu")

    @precondition(lambda self: self.served is not None)
    @rule(applies=st.booleans())
    def save_delta(self, applies):
        delta = jembed.save_delta(path := self.new_path(), self.model, since=self.chain)
        self.chain.append(path)
        self.unapplied.append((path, copy.deepcopy(self.expected.rows), sum(delta.tables.values())))
        if not applies:
            return
        if len(self.unapplied) == 2 and self.unapplied[0][2]:
            with pytest.raises(jembed.CheckpointError):
                jembed.apply_delta(path, self.served)
            if self.server is not None:
                with pytest.raises(jembed.CheckpointError):
                    self.server.apply_delta(path)
            self.serves_the_expected_rows()
        for path, self.served_rows, _ in self.unapplied:  # noqa: B020
            meanwhile = self.threads.submit(self.served.read, keys := self.keys_of(range(ROWS)))
            before = self.served.read(keys)
            jembed.apply_delta(path, self.served)
            if self.server is not None:
                self.server.apply_delta(path)
            after = self.served.read(keys)
            assert any(np.array_equal(meanwhile.result(), rows) for rows in (before, after))
        self.unapplied = []

    @precondition(lambda self: self.served is not None)
    @rule(starts_a_server=st.booleans())
    def fold(self, starts_a_server):
        self.chain = [jembed.fold_deltas(self.new_path(), since=self.chain).path]
        if starts_a_server:
            jembed.restore(self.chain[0], self.served)
            self.start_server(None)
            self.served_rows = self.unapplied[-1][1] if self.unapplied else self.served_rows
            self.unapplied = []

    @precondition(lambda self: self.served is not None)
    @invariant()
    def serves_the_expected_rows(self):
        self.assert_has_rows(self.served, self.served_rows, self.tolerance)
        if self.server is not None:
            keys = self.keys_of(range(ROWS))
            assert self.server(keys[:, None].tolist()).tolist() == self.served.read(keys).tolist()

    @rule(seed=seeds)
    def search(self, seed):
        """It must find no row that was deleted, or that a delta has removed."""
        queries = normal(1, WIDTH, seed=seed)
        for table in filter(lambda table: table is not None, (self.model, self.served)):
            keys = self.keys_of(range(ROWS))
            keys = keys[np.asarray(table.contains(keys))]
            expected = reference.top_k(queries, table.read(keys), ROWS, ids=keys)
            scores, found = table.top_k(queries, ROWS)
            np.testing.assert_allclose(scores, expected[0], 1e-5, 1e-5)
            assert sorted(found[0].tolist()) == sorted(expected[1][0])

    @rule(bags=two_bags)
    def quantize(self, bags):
        small = jembed.quantize(self.model, "int8")
        self.assert_has_rows(small, self.expected.rows, 0.03)
        np.testing.assert_allclose(small(self.batch_of(bags)), self.expected.pooled(bags), 0, 0.06)


@pytest.mark.standard_promotion
def test_a_life_agrees_with_a_dict_of_rows(request, tmp_path, server, few_rows_in_flight):
    options = "lives", "draw_seed", "every_implementation", "large"
    count, seed, *allowed = map(request.config.getoption, options)
    checks = list(hypothesis.HealthCheck)
    settings = hypothesis.settings(
        max_examples=count, stateful_step_count=25, suppress_health_check=checks, derandomize=False
    )
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        make = hypothesis.seed(seed)(lambda: Life(tmp_path, server.url, threads, *allowed))
        run_state_machine_as_test(make, settings=settings)
