"""Against PyTorch and FBGEMM, where those are right."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from peers import peer, torch  # noqa: F401

import jembed
from jembed import Bags, optim

from support import assert_close, assert_equal, normal, random_bags, train


@pytest.fixture(scope="module")
def fbgemm(torch):
    peer("fbgemm_gpu")
    return importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")


@pytest.mark.parametrize("padding_id", [None, 4])
@pytest.mark.parametrize(
    ("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)]
)
def test_torch_embedding_bag(implementation, torch, mode, weighted, padding_id):
    table, cotangent = normal(11, 20), normal(6, 20)
    bags = random_bags(11, weighted=weighted, spare=0)
    inputs = [table, bags.weights][: 1 + weighted]
    tensors = [torch.tensor(array, requires_grad=True) for array in inputs]
    expected = torch.nn.functional.embedding_bag(
        torch.tensor(bags.ids),
        tensors[0],
        torch.tensor(bags.offsets),
        mode=mode,
        per_sample_weights=tensors[1] if weighted else None,
        include_last_offset=True,
        padding_idx=padding_id,
    )
    expected.backward(torch.tensor(cotangent))

    def pool(table, weights=None):
        options = {"mode": mode, "padding_id": padding_id, "implementation": implementation}
        return jembed.embedding_bag(table, Bags(bags.ids, bags.offsets, weights), **options)

    pooled, backward = jax.vjp(jax.jit(pool), *inputs)
    assert_close(pooled, expected.detach().numpy())
    for ours, theirs in zip(backward(jnp.asarray(cotangent)), tensors, strict=True):
        assert_close(ours, theirs.grad.numpy())


BATCHES = [(random_bags(18, seed=i, spare=0), normal(6, 8, seed=i)) for i in range(100)]


@pytest.mark.parametrize(
    ("rule", "name", "decay"),
    [
        (optim.sgd(0.05), "EXACT_SGD", "NONE"),
        (optim.adagrad(0.05, eps=1e-3), "EXACT_ADAGRAD", "NONE"),
        (optim.rowwise_adagrad(0.05, eps=1e-3), "EXACT_ROWWISE_ADAGRAD", "NONE"),
        (optim.rowwise_adagrad(0.05, eps=1e-3, l2=0.1), "EXACT_ROWWISE_ADAGRAD", "L2"),
        (
            optim.rowwise_adagrad(0.05, eps=1e-3, weight_decay=0.1),
            "EXACT_ROWWISE_ADAGRAD",
            "DECOUPLE",
        ),
    ],
    ids=str,
)
def test_fbgemm_optimizers(implementation, torch, fbgemm, rule, name, decay):
    table = normal(20, 8)
    # FBGEMM only applies weight decay to a table that two features share.
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(20, 8, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
        feature_table_map=[0, 0],
        optimizer=fbgemm.OptimType[name],
        learning_rate=0.05,
        eps=1e-3,
        weight_decay=0 if decay == "NONE" else 0.1,
        weight_decay_mode=fbgemm.WeightDecayMode[decay],
    )
    module.split_embedding_weights()[0].copy_(torch.tensor(table))
    for bags, cotangent in BATCHES:
        pooled = module(torch.tensor(bags.ids).long(), torch.tensor(bags.offsets).long())
        pooled.backward(torch.tensor(np.hstack(np.split(cotangent, 2))))
    trained, _ = train(rule, table, BATCHES, implementation)
    assert_close(trained, module.split_embedding_weights()[0].numpy(), slack=3)


@pytest.mark.parametrize(
    ("rule", "name", "settings"),
    [
        (optim.sgd(0.05), "SGD", {}),
        (optim.adagrad(0.05, eps=1e-3), "Adagrad", {"eps": 1e-3}),
        # SparseAdam adds eps before the bias correction, so it has to be too small to matter.
        (optim.adam(0.05, eps=1e-15), "SparseAdam", {"eps": 1e-15}),
    ],
    ids=str,
)
def test_torch_sparse_optimizers(implementation, torch, rule, name, settings):
    table = normal(20, 8)
    options = {"freeze": False, "mode": "sum", "sparse": True, "include_last_offset": True}
    module = torch.nn.EmbeddingBag.from_pretrained(torch.tensor(table), **options)
    optimizer = getattr(torch.optim, name)(module.parameters(), lr=0.05, **settings)
    for bags, cotangent in BATCHES:
        optimizer.zero_grad()
        module(torch.tensor(bags.ids), torch.tensor(bags.offsets)).backward(torch.tensor(cotangent))
        optimizer.step()
    assert_close(
        train(rule, table, BATCHES, implementation)[0], module.weight.detach().numpy(), slack=3
    )


@pytest.mark.parametrize(
    ("rule", "name", "settings"),
    [
        (optim.momentum(0.05, l2=0.1), "SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        (optim.momentum(0.05, nesterov=True), "SGD", {"momentum": 0.9, "nesterov": True}),
        (optim.adam(0.05, eps=1e-3, l2=0.1), "Adam", {"eps": 1e-3, "weight_decay": 0.1}),
        (optim.adam(0.05, eps=1e-3, weight_decay=0.1), "AdamW", {"eps": 1e-3, "weight_decay": 0.1}),
    ],
    ids=str,
)
def test_torch_dense_optimizers_when_every_row_is_touched(
    implementation, torch, rule, name, settings
):
    table, bags = normal(3, 8), Bags.from_lists([[0, 1], [2], [1, 1], [], [0], [2]])
    weight = torch.tensor(table, requires_grad=True)
    optimizer = getattr(torch.optim, name)([weight], lr=0.05, **settings)
    for _, cotangent in BATCHES:
        optimizer.zero_grad()
        ids, offsets = torch.tensor(bags.ids), torch.tensor(bags.offsets[:-1])
        torch.nn.functional.embedding_bag(ids, weight, offsets, mode="sum").backward(
            torch.tensor(cotangent)
        )
        optimizer.step()
    trained, _ = train(rule, table, [(bags, cotangent) for _, cotangent in BATCHES], implementation)
    assert_close(trained, weight.detach().numpy(), slack=3)


def test_fbgemm_batch_index_select(implementation, torch, fbgemm):
    tables = [normal(5, 4), normal(9, 12), normal(3, 8)]
    ids = [np.array(each) for each in ([4, 4, 0], [8, 1, 1, 1, 2], [2])]
    flat = torch.tensor(np.concatenate([table.ravel() for table in tables]), requires_grad=True)
    shapes = [list(sizes) for sizes in zip(*(table.shape for table in tables), strict=True)]
    expected = torch.ops.fbgemm.batch_index_select_dim0(
        flat, torch.tensor(np.concatenate(ids)), [len(each) for each in ids], *shapes
    )
    expected.sin().sum().backward()

    def loss(tables):
        rows = jembed.batch_index_select(tables, ids, implementation=implementation)
        joined = jnp.concatenate([each.ravel() for each in rows])
        return jnp.sin(joined).sum(), joined

    grads, selected = jembed.grad(loss, has_aux=True)(tables)
    assert_equal(selected, expected.detach().numpy())
    assert_close(np.concatenate([grad.to_dense().ravel() for grad in grads]), flat.grad.numpy())
