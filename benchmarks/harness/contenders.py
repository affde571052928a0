"""Who takes part. Each does a sum lookup, and a rule's step with its lookup."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from benchmarks.workload import Batch, Workload


class Contender(Protocol):
    """Made from a `Workload` and a device: "cpu" or "gpu"."""

    def use_rule(self, name: str) -> None:
        """Starts one of RULES afresh, or raises NotImplementedError."""

    def load(self, workload: Workload, batch: Batch) -> Any:
        """A batch in the contender's own form, on the device."""

    def to_device(self, array: np.ndarray) -> Any: ...

    def lookup(self, batch: Any) -> Any:
        """[bags, tables × width]."""

    def step(self, batch: Any, cotangent: Any) -> Any: ...

    def wait(self, result: Any) -> None: ...

    def to_numpy(self, result: Any) -> np.ndarray: ...

    def profile(self, run: Callable[[], Any]) -> list[float]:
        """The seconds of each kernel, copy and fill that `run` has the GPU do."""

    def peak_gpu_bytes(self) -> int: ...


@dataclasses.dataclass(frozen=True)
class Entry:
    module: str
    factory: str
    packages: tuple[str, ...]
    environment: Mapping[str, str]

    @property
    def spins(self) -> bool:
        return "torch" in self.packages or self.module == "harness.limit"


# jembed asks for huge pages by itself. The peers get them too, which makes them faster.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "THP_MEM_ALLOC_ENABLE": "1"}

ENTRIES = {
    "jembed": Entry("harness.jax_contenders", "Jembed", (), {}),
    "jembed-skip": Entry("harness.jax_contenders", "JembedUnchecked", (), {}),
    "jembed-xla": Entry("harness.jax_contenders", "JembedOnXla", (), {}),
    "fbgemm": Entry("harness.torch_contenders", "Fbgemm", ("torch", "fbgemm_gpu"), _HUGE_PAGES),
    "torch": Entry("harness.torch_contenders", "TorchEmbeddingBag", ("torch",), _HUGE_PAGES),
    "sparse-jax": Entry("harness.jax_contenders", "SparseJax", (), _HUGE_PAGES),
    "nnx-optax": Entry("harness.jax_contenders", "FlaxEmbed", (), _HUGE_PAGES),
}
LIMIT = "limit"
QUANTIZED_ENTRIES = {
    "jembed-quantized": Entry("quantized", "Jembed", (), {}),
    "fbgemm-quantized": Entry("quantized", "Fbgemm", ("torch", "fbgemm_gpu"), _HUGE_PAGES),
    "torch-quantized": Entry("quantized", "Torch", ("torch",), _HUGE_PAGES),
}
FLOAT8_ENTRIES = {
    "float8-quantized": Entry("quantized", "Float8", (), {}),
    "bfloat16-quantized": Entry("quantized", "Bfloat16", (), {}),
}
DLRM_ENTRIES = {
    "jembed-dlrm": Entry("dlrm", "jembed_dlrm", (), {}),
    "fbgemm-dlrm": Entry("dlrm", "fbgemm_dlrm", ("torch", "fbgemm_gpu"), _HUGE_PAGES),
}
OFFLOAD_ENTRIES = {
    "jembed-cached": Entry("harness.jax_contenders", "JembedCached", (), {}),
    "jembed-uncached": Entry("harness.jax_contenders", "JembedUncached", (), {}),
    "fbgemm-cached": Entry("harness.torch_contenders", "FbgemmCached", ("torch", "fbgemm_gpu"), {}),
    "fbgemm-uncached": Entry(
        "harness.torch_contenders", "FbgemmUncached", ("torch", "fbgemm_gpu"), {}
    ),
}
DEFAULT_NAMES = {
    "cpu": ("jembed", "fbgemm", "torch", "sparse-jax", "nnx-optax"),
    "gpu": tuple(ENTRIES),
}
ENTRIES["jembed-jit"] = Entry("harness.jax_contenders", "JembedUnderJit", (), {})
ENTRIES["jembed-nnx-jit"] = Entry("harness.jax_contenders", "JembedUnderNnxJit", (), {})
ENTRIES |= (
    QUANTIZED_ENTRIES
    | FLOAT8_ENTRIES
    | DLRM_ENTRIES
    | OFFLOAD_ENTRIES
    | {LIMIT: Entry("harness.limit", "Limit", (), {})}
)
