"""jembed's peers in PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.workload import CACHED_SHARE, EPS, LEARNING_RATE, Batch, Workload


class _Torch:
    def __init__(self, workload: Workload, device: str) -> None:
        self.workload = workload
        self.device = torch.device({"cpu": "cpu", "gpu": "cuda"}[device])

    def fill(self, tables: list) -> list:
        for index, start, block in self.workload.table_blocks():
            tables[index][start : start + len(block)] = torch.from_numpy(block)
        return tables

    def to_device(self, array: np.ndarray) -> Any:
        return torch.tensor(array, device=self.device)

    def wait(self, result: Any) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def to_numpy(self, result: Any) -> np.ndarray:
        return result.detach().cpu().float().numpy()

    def profile(self, run: Callable[[], Any]) -> list[float]:
        activity = getattr(torch.profiler.ProfilerActivity, self.device.type.upper())
        with torch.profiler.profile(activities=[activity]) as profile:
            run()
        on_gpu = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        return [event.device_time / 1e6 for event in on_gpu]

    def peak_gpu_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()


def _loss(pooled: Any, cotangent: Any) -> Any:
    return torch.dot(pooled.float().view(-1), cotangent.view(-1))


class Fbgemm(_Torch):
    """The table-batched module with its fused optimizer, and with its check of the ids off."""

    location_on_a_gpu = "DEVICE"

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        self.rule = ""
        self.use_rule("rowwise_adagrad" if device == "gpu" else "sgd")

    def use_rule(self, name: str) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        if name == "adam" and self.device.type == "cpu":
            raise NotImplementedError(name)
        if name == self.rule:
            return
        place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        if self.device.type == "cuda":
            place = (tbe.EmbeddingLocation[self.location_on_a_gpu], tbe.ComputeDevice.CUDA)
        self.rule = name
        self.module: Any = None
        self.module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, self.workload.width, *place) for rows in self.workload.sizes],
            optimizer=tbe.OptimType["ADAM" if name == "adam" else f"EXACT_{name.upper()}"],
            weights_precision=tbe.SparseType.from_dtype(getattr(torch, self.workload.dtype)),
            learning_rate=LEARNING_RATE,
            eps=EPS,
            stochastic_rounding=False,
            cache_load_factor=CACHED_SHARE,
            bounds_check_mode=tbe.BoundsCheckMode.NONE,
        )
        self.fill(self.module.split_embedding_weights())

    def load(self, workload: Workload, batch: Batch) -> Any:
        arrays = [self.to_device(array).long() for array in batch]  # Or it converts them each time.
        weights = workload.weights(batch)
        return arrays if weights is None else [*arrays, self.to_device(weights).requires_grad_()]

    def lookup(self, batch: Any) -> Any:
        with torch.no_grad():
            return self.module(*batch)

    def step(self, batch: Any, cotangent: Any) -> None:
        batch[-1].grad = None  # Any weights get a new gradient, and not a sum.
        _loss(self.module(*batch), cotangent).backward()


class FbgemmCached(Fbgemm):
    location_on_a_gpu = "MANAGED_CACHING"


class FbgemmUncached(Fbgemm):
    location_on_a_gpu = "MANAGED"


class TorchEmbeddingBag(_Torch):
    """A call of the function for each table. It has no row-wise Adagrad, so that is written out."""

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        options = {"device": self.device, "dtype": getattr(torch, workload.dtype)}
        self.tables = self.fill([torch.empty(n, workload.width, **options) for n in workload.sizes])

    def use_rule(self, name: str) -> None:
        if name != "rowwise_adagrad" or len(self.tables) > 1:
            raise NotImplementedError(name)
        self.sums = torch.zeros(len(self.tables[0]), device=self.device)

    def load(self, workload: Workload, batch: Batch) -> Any:
        return [[*map(self.to_device, own)] for own in workload.by_table(batch)]

    def _pool(self, table: Any, ids: Any, offsets: Any) -> Any:
        if self.workload.bag_size is None:
            return functional.embedding(ids, table, sparse=True)
        return functional.embedding_bag(
            ids, table, offsets, mode="sum", sparse=True, include_last_offset=True
        )

    def lookup(self, batch: Any) -> Any:
        if len(batch) == 1:
            return self._pool(self.tables[0], *batch[0])
        return torch.cat(
            [self._pool(t, *own) for t, own in zip(self.tables, batch, strict=True)], 1
        )

    def step(self, batch: Any, cotangent: Any) -> None:
        table = self.tables[0]
        trained = table.detach().requires_grad_()
        (grad,) = torch.autograd.grad(_loss(self._pool(trained, *batch[0]), cotangent), trained)
        grad = grad.coalesce()
        rows, values = grad.indices()[0], grad.values()
        sums = self.sums[rows] + torch.einsum("ij,ij->i", values, values) / values.shape[1]
        self.sums[rows] = sums
        values.mul_((-LEARNING_RATE / (sums.sqrt() + EPS))[:, None])
        table.add_(grad)
