"""What `jembed.grad` knows about the dense arrays that it has returned, which their types omit.

It is known of the very array or tracer, so not of one that has passed into or out of a transform.
"""

import weakref
from typing import Any

_returned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_gradient(gradient: Any) -> Any:
    _returned[id(gradient)] = gradient
    return gradient


def is_single_gradient(value: Any) -> bool:
    """Whether it is one gradient, and not what `scan` or `vmap` has stacked."""
    return id(value) in _returned


shapes_judged_dense: set[tuple[int, ...]] = set()
"""Of the dense gradients that jembed.grad has returned, having warned of them if need be."""
