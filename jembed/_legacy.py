"""Opens the pickles of 0.1.0, which name the private modules that it had. This list is final."""

import sys
from types import ModuleType
from typing import Any

from jembed import _pickled

_MODULES = """
    _assignment _bags _collection _kernel_types _keys _layout _modules _offload_options _optimizer
    _packing _pinned _placement _quantized _sealed _slots _sparse_grad _split_keys _table
    _table_param _tree_optimizer _warnings _autodiff._sparse_grad _core._kernel_types
    _core._mapped_table _core._offload_options _core._sealed _core._warnings _ids._bags _ids._keys
    _ids._packed _ids._split_keys _nn._collection _nn._modules _nn._optimizer _nn._pinned
    _primitives._quantized _scoring._sampler _tables._first_values _tables._key_index
    _tables._layout _tables._leaves _tables._placement _tables._table _tables._table_param
    offload._store offload._table_store optim._base optim._formulas optim._rules
    optim._tree_optimizer optim._wrappers sharding._plan sharding._route sharding._row_order
    sharding._schemes sharding._shard_layout sharding._sharded_table storage._checkpoints
    storage._warm_start
"""


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that walk over all modules must not meet one file twice.
            raise AttributeError(name)
        return getattr(_pickled, name)


def install() -> None:
    """Comes after jembed's own imports, so that a module which still exists is left alone."""
    for name in _MODULES.split():
        sys.modules.setdefault(f"jembed.{name}", _OldModule(f"jembed.{name}"))


def name_kind(variable: Any, key: str) -> None:
    """The variables of 0.1.0 do not say what kind of table they hold."""
    if getattr(variable.get_metadata("on_get_value", None), "__name__", "") == "_to_device":
        variable.set_metadata(key, "pinned_host")
    elif isinstance(variable.get_raw_value(), _pickled.MappedTable):
        variable.set_metadata(key, "pinned_with_cache")
