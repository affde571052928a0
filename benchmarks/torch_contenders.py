"""jembed's peers in PyTorch."""

from typing import Any

import numpy as np
import torch

from benchmarks.workload import EPS, LEARNING_RATE, Workload


class _Torch:
    module: Any

    def __init__(self, workload: Workload, device: str) -> None:
        self.workload = workload
        self.device = torch.device({"cpu": "cpu", "gpu": "cuda"}[device])
        self.cotangent = torch.from_numpy(workload.cotangent()).to(self.device)

    def fill(self, table: Any) -> Any:
        for start, block in self.workload.table_blocks():
            table[start : start + len(block)] = torch.from_numpy(block)
        return table

    def load(self, ids: np.ndarray) -> Any:
        return [torch.tensor(array, device=self.device) for array in (ids, self.workload.offsets())]

    def lookup(self, batch: Any) -> Any:
        with torch.no_grad():
            return self.module(*batch)

    def loss(self, batch: Any) -> Any:
        return torch.dot(self.module(*batch).view(-1), self.cotangent.view(-1))

    def wait(self, result: Any) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def to_numpy(self, result: Any) -> np.ndarray:
        return result.cpu().numpy()

    def peak_gpu_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()


class Fbgemm(_Torch):
    """The table-batched module with its fused optimizer, and with its check of the ids off."""

    def __init__(self, workload: Workload, device: str) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        super().__init__(workload, device)
        place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        if device == "gpu":
            place = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
        self.module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(workload.rows, workload.width, *place)],
            optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=LEARNING_RATE,
            eps=EPS,
            bounds_check_mode=tbe.BoundsCheckMode.NONE,
        )
        self.fill(self.module.split_embedding_weights()[0])

    def load(self, ids: np.ndarray) -> Any:
        return [tensor.long() for tensor in super().load(ids)]  # It would convert them each time.

    def step(self, batch: Any) -> None:
        self.loss(batch).backward()


class TorchEmbeddingBag(_Torch):
    """With a sparse gradient. PyTorch has no row-wise Adagrad, so that is written out."""

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        table = self.fill(torch.empty(workload.rows, workload.width, device=self.device))
        self.module = torch.nn.EmbeddingBag.from_pretrained(
            table, freeze=False, mode="sum", sparse=True, include_last_offset=True
        )
        self.sums = torch.zeros(workload.rows, device=self.device)

    def step(self, batch: Any) -> None:
        table = self.module.weight
        (grad,) = torch.autograd.grad(self.loss(batch), table)
        with torch.no_grad():
            grad = grad.coalesce()
            rows, values = grad.indices()[0], grad.values()
            sums = self.sums[rows] + torch.einsum("ij,ij->i", values, values) / values.shape[1]
            self.sums[rows] = sums
            values.mul_((-LEARNING_RATE / (sums.sqrt() + EPS))[:, None])
            table.add_(grad)
