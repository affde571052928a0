"""Optimizer state and collision-free tables, from and to PyTorch, FBGEMM and TorchRec."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from peers import peer, torch  # noqa: F401
from safetensors.numpy import load_file
from saved_models import bits, make, one_table, tables_of, train

import jembed
from jembed import optim
from jembed._blocks import _table_rows
from jembed.sharding import RowWise

from meshes import make_mesh, needs_8_devices, sharded
from support import assert_close, assert_equal, normal

pytestmark = pytest.mark.standard_promotion
ROWS, TX = normal(9, 4), optax.sgd(0.1)
DRAM = jembed.Placement(memory=jembed.Offload("dram", cache_rows=4))


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(_table_rows, "BLOCK_BYTES", 128)


def build(sparse, tx=TX, rows=9, **options):
    model = nnx.Dict(item=jembed.Embed(rows, 4, rngs=nnx.Rngs(0), **options))
    return model, jembed.Optimizer(model, tx, sparse=sparse)


@needs_8_devices
@pytest.mark.large
def test_a_file_takes_the_state_to_another_placement(tmp_path):
    saved, path = make(), tmp_path / "tables.safetensors"
    train(*saved, range(2))
    jembed.save_tables(path, *saved)
    arrays = load_file(path)
    assert arrays["users.weight.step"] == arrays["words.weight.step"] == 2
    with jax.set_mesh(make_mesh(2)):
        model, optimizer = make(1, placement=sharded(RowWise("x")), placements={"users": DRAM})
        jembed.load_tables(path, model, optimizer)
        for name, table in tables_of(model).items():
            ids = np.arange(table.num_embeddings)
            found, expected = optimizer.read_state(table, ids), saved[1].read_state(name, ids)
            jax.tree.map(assert_equal, found, expected)
            assert all(slot.any() for slot in found.values())
        jembed.save_tables(path, model, optimizer)
    jax.tree.map(assert_equal, load_file(path), arrays)


@pytest.mark.parametrize(
    ("name", "settings", "sparse", "tx"),
    [
        ("Adagrad", {"eps": 1e-8}, optim.adagrad(0.1), TX),
        ("SGD", {"momentum": 0.9}, optim.momentum(0.1), TX),
        ("Adam", {}, optim.adam(0.1), TX),
        ("Adam", {}, "tx", optax.adam(0.1)),
        ("SparseAdam", {}, optim.adam(0.1), TX),
    ],
)
def test_training_goes_on_from_pytorch_and_back(torch, name, settings, sparse, tx):
    theirs = torch.nn.ModuleDict({"item": torch.nn.Embedding(9, 4, sparse=name == "SparseAdam")})
    their_optimizer = getattr(torch.optim, name)(theirs.parameters(), 0.1, **settings)

    def their_step(seed):
        their_optimizer.zero_grad()
        (theirs.item(torch.arange(9)) * torch.tensor(normal(9, 4, seed=seed))).sum().backward()
        their_optimizer.step()

    @nnx.jit
    def step(model, optimizer, cotangent):
        loss = lambda model: (model.item(np.arange(9)) * cotangent).sum()
        optimizer.update(model, jembed.grad(loss)(model))

    both = lambda: {"model": theirs.state_dict(), "optimizer": their_optimizer.state_dict()}
    model, optimizer = build(sparse, tx)
    their_step(0), their_step(1)
    jembed.load_tables(both(), model, optimizer)
    their_step(2), step(model, optimizer, normal(9, 4, seed=2))
    assert_close(model.item.embedding[...], theirs.item.weight.detach())
    step(model, optimizer, normal(9, 4, seed=3))
    jembed.save_tables(both(), model, optimizer)
    their_step(4), step(model, optimizer, normal(9, 4, seed=4))
    assert_close(model.item.embedding[...], theirs.item.weight.detach())


def test_numbered_parameters_of_one_height_need_their_names(torch):
    theirs = torch.nn.ModuleDict({name: torch.nn.Embedding(9, 4) for name in ("user", "item")})
    model, optimizer = build(optim.adagrad(0.1))

    def load(parameters, **options):
        their_optimizer = torch.optim.Adagrad(parameters, 0.1)
        their_optimizer.state[theirs.item.weight]["sum"].fill_(3)
        source = theirs.state_dict() | their_optimizer.state_dict()
        optimizer.write_state("item", 0, {"accumulator": np.zeros(4)})
        jembed.load_tables(source, model, optimizer, **options)
        assert (optimizer.read_state("item", 0)["accumulator"] == 3).all()

    load(theirs.named_parameters())
    load(theirs.parameters(), state={"accumulator": {"item": "state.1.sum"}}, step=0)
    for parameters in (theirs.parameters(), theirs.item.parameters()):
        with pytest.raises(ValueError, match="named_parameters"):
            load(parameters)


def test_fbgemms_own_lists(torch):
    tbe = peer("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(9, 4, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)] * 2,
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
    )
    module(torch.tensor([0, 7, 7]), torch.tensor([0, 1, 3])).sum().backward()
    source = {"weights": module.split_embedding_weights(), "state": module.get_optimizer_state()}
    model, optimizer = build(optim.rowwise_adagrad(0.1))
    jembed.load_tables(source, model, optimizer, names={"item": "weights.1"})
    assert_equal(model.item.embedding[...], source["weights"][1])
    assert_equal(optimizer.read_state("item", [0, 7])["accumulator"], [0, 4])


SUM, MOMENTS = {"item.weight.sum": ROWS**2}, {"exp_avg": ROWS, "exp_avg_sq": ROWS**2}
FUSED_ADAM = {"state": {"item.weight": {"item.momentum1": ROWS**2, "item.exp_avg_sq": ROWS**2}}}
BAD_STATE = {
    "no 'model.item.weight.sum'": (
        optim.adagrad(1),
        {"user.weight": ROWS, "user.weight.sum": ROWS},
    ),
    "trained with another rule. Use": (optim.adagrad(1), FUSED_ADAM),
    "has 'item.weight.max_exp_avg_sq'": (
        optim.adam(1),
        {"item.weight": MOMENTS | {"step": 1, "max_exp_avg_sq": ROWS**2}},
    ),
    "negative values": (optim.adagrad(1), {"item.weight.item.momentum1": ROWS}),
    r"is floats of \[9\]": (optim.rowwise_adagrad(1), SUM),
    "bias correction needs": (optim.adam(1), FUSED_ADAM),
    "its schedule": (optim.adagrad(optax.linear_schedule(1, 0, 9)), SUM),
    "one whole number": (optim.adam(1), {"item.weight": MOMENTS | {"step": 0.5}}),
    "could be 'a": (optim.adagrad(1), {"a": SUM, "b": SUM}),
}


@pytest.mark.parametrize("message", BAD_STATE)
def test_state_that_does_not_fit_changes_nothing(message):
    rule, state = BAD_STATE[message]
    with pytest.raises(ValueError, match=message):
        jembed.load_tables({"model.item.weight": ROWS, **state}, *(built := build(rule)))
    assert bits(*built) == bits(*build(rule))


def test_slots_and_steps_can_be_named(tmp_path):
    model, optimizer = build(optim.adam(optax.linear_schedule(1, 0, 9)))
    state = {"first_moment": "m/{table}", "second_moment": "{name}_v", "step": "global_step"}
    source = {"item.weight": ROWS, "m/item": -ROWS, "item.weight_v": ROWS**2, "global_step": 7}
    jembed.load_tables(source, model, optimizer, state=state)
    assert optimizer.table_states["item"].count[...] == 7 and optimizer.step[...] == 0
    jembed.save_tables(tmp_path / "a.safetensors", model, optimizer, state=state)
    jax.tree.map(assert_equal, load_file(tmp_path / "a.safetensors"), source)
    with pytest.raises(ValueError, match="state has 'sum', but these tables have"):
        jembed.load_tables(source, model, optimizer, state={"sum": "{name}.sum"})
    with pytest.raises(ValueError, match="no optimizer"):
        jembed.load_tables(source, model, state=state)


def test_a_state_dict_is_checked_before_any_of_it_is_written():
    model, optimizer = build(optim.adagrad(1))
    target = {"item.weight": np.zeros((9, 4)), "item.weight.sum": jax.numpy.zeros((9, 4))}
    with pytest.raises(ValueError, match="can be written in place"):
        jembed.save_tables(target, model, optimizer)
    with pytest.raises(ValueError, match="does not fit"):
        jembed.save_tables(target, nnx.Dict(item=one_table(ROWS[:8])))
    assert not target["item.weight"].any()


@pytest.mark.large
@pytest.mark.host_only
@pytest.mark.parametrize("kind", ["sorted", "hashed"])
def test_a_collision_free_table_becomes_a_virtual_one(torch, kind, tmp_path):
    rec, managed = peer("torchrec"), peer("torchrec.modules.mc_modules")
    cpu, keys = torch.device("cpu"), np.array([2**60, 7, 40, 2**33 + 1, 12, 3])
    if kind == "sorted":
        module = managed.MCHManagedCollisionModule(9, cpu, managed.LFU_EvictionPolicy(), 1)
    else:
        hashed = peer("torchrec.modules.hash_mc_modules")
        module = hashed.HashZchManagedCollisionModule(6, cpu, total_num_buckets=1).eval()
        module._hash_zch_identities[:, 0] = torch.tensor(keys)  # Only a GPU can insert them.
    size = module.output_size()
    tables = [rec.EmbeddingBagConfig(size, 4, "item", feature_names=["item"])]
    theirs = peer("torchrec.modules.mc_embedding_modules").ManagedCollisionEmbeddingBagCollection(
        rec.EmbeddingBagCollection(tables),
        managed.ManagedCollisionCollection({"item": module}, tables),
    )
    weights = theirs._embedding_module.named_parameters("_embedding_module")
    their_optimizer = rec.optim.RowWiseAdagrad(weights, 0.1)

    def look_up(keys):
        lengths = torch.ones(len(keys), dtype=torch.int32)
        batch = rec.KeyedJaggedTensor.from_lengths_sync(["item"], torch.tensor(keys), lengths)
        return theirs(batch)[0].values()

    look_up(np.r_[keys, keys[2:4]])
    (look_up(keys) * torch.arange(6)[:, None]).sum().backward()
    their_optimizer.step()
    expected = look_up(keys).detach().numpy()
    if kind == "hashed":
        module._hash_zch_identities[5], keys = -1, keys[:5]
    source = {"model": theirs.state_dict(), "optimizer": their_optimizer.state_dict()}

    def build(rows, **options):
        table = jembed.Table(rows, 4, **options)
        model = jembed.EmbeddingCollection({"item": table}, rngs=nnx.Rngs(0))
        return model, jembed.Optimizer(model, TX, sparse=optim.rowwise_adagrad(0.1))

    for _ in range(2):
        model, optimizer = build(None, placement=DRAM)
        jembed.load_tables(source, model, optimizer)
        assert model.tables["item"].num_keys == keys.size
        assert_equal(model.tables["item"].read(keys), expected[: keys.size])
        assert_equal(optimizer.read_state("item", keys)["accumulator"], np.arange(keys.size) ** 2)
        jembed.save_tables(source := tmp_path / "tables.safetensors", model, optimizer)
    with pytest.raises(ValueError, match="is not virtual"):
        jembed.load_tables(theirs.state_dict(), build(size)[0])
