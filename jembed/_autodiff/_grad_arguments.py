"""Splits a call's arguments, NNX modules among them, into arrays to differentiate and the rest."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from flax.errors import TraceContextError

from jembed._core._values import is_table_value, value_of
from jembed._tables._leaves import describe_leaves
from jembed._tables._owners import dotted


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _is_whole(value: Any) -> bool:
    return _is_node(value) or is_table_value(value)


def _is_variable(value: Any) -> bool:
    return isinstance(value, nnx.Variable)


def _arrays_of(tree: Any) -> Any:
    return jax.tree.map(lambda part: None if _is_node(part) else part, tree, is_leaf=_is_node)


def _changed_since(state: nnx.State) -> Callable[[tuple, Any], bool]:
    """A filter for the variables that are new, or hold other arrays."""
    before = {path: jax.tree.leaves(value) for path, value in nnx.to_flat_state(state)}

    def has_changed(path: tuple, value: Any) -> bool:
        now = jax.tree.leaves(value)
        return path not in before or [*map(id, before[path])] != [*map(id, now)]

    return has_changed


class Arguments:
    """The arguments of one call of a differentiated function.

    Attributes:
        leaves: the arrays to differentiate.
        described: for each leaf, what its type and its name say of it.
    """

    def __init__(self, args: tuple, kwargs: dict[str, Any], argnums: Any) -> None:
        self._has_one_argnum = isinstance(argnums, int | nnx.DiffState)
        self._filters = _filters_by_position([argnums] if self._has_one_argnum else argnums, args)
        flat = [jax.tree.flatten(arg, is_leaf=_is_whole) for arg in (*args, kwargs)]
        self._trees = [tree for _, tree in flat]
        self._parts = {(a, i): part for a, (ps, _) in enumerate(flat) for i, part in enumerate(ps)}

        # One split of all the nodes keeps what they share. Differentiated ones come first, so that
        # a shared variable is theirs.
        self._places = sorted(
            (place for place, part in self._parts.items() if _is_node(part)),
            key=lambda place: place[0] not in self._filters,
        )
        self._nodes = [self._parts[place] for place in self._places]
        split: Any = nnx.split(self._nodes, self._is_chosen, ...)
        self._graph, self._chosen, self._rest = split
        chosen = self._chosen
        arrays = {
            place: part
            for place, part in self._parts.items()
            if place[0] in self._filters and not _is_node(part)
        }
        values, self._chosen_tree = jax.tree.flatten((chosen, arrays), is_leaf=is_table_value)
        self._values = [*map(value_of, values)]
        self.leaves = [value.differentiated for value in self._values]
        given = [chosen, *(_arrays_of(args[index]) for index in sorted(self._filters))]
        self.described = [leaf for tree in given for leaf in describe_leaves(tree)]

    def _is_chosen(self, path: tuple, variable: Any) -> bool:
        place = self._places[path[0]]
        if place[0] not in self._filters:
            return False
        chooses = self._filters[place[0]]
        if chooses is None:  # A variable that is passed by itself is meant, whatever its type.
            return _is_variable(self._parts[place]) or isinstance(variable, nnx.Param)
        return nnx.filterlib.to_predicate(chooses)(path[1:], variable)

    def call(self, function: Callable, leaves: Sequence[Any]) -> tuple[Any, nnx.State]:
        """Calls `function` with these leaves. Returns its result, and the variables it changed."""
        chosen, arrays = self._chosen_tree.unflatten(
            value.with_differentiated(leaf)
            for value, leaf in zip(self._values, leaves, strict=True)
        )
        nodes = nnx.merge(self._graph, chosen, self._rest, copy=True)
        has_changed = _changed_since(nnx.state(nodes))
        parts = {**self._parts, **arrays, **dict(zip(self._places, nodes, strict=True))}
        *args, kwargs = (self._rebuild(index, parts) for index in range(len(self._trees)))
        result = function(*args, **kwargs)
        return result, nnx.state(nodes, has_changed)

    def microbatches(self) -> dict[Any, Any]:
        """The arrays with a first axis that are neither differentiated nor in a module."""
        own = {place: part for place, part in self._parts.items() if place[0] not in self._filters}
        arrays = {place: part for place, part in own.items() if not _is_whole(part)}
        return {place: part for place, part in arrays.items() if getattr(part, "shape", ())}

    def with_others(self, parts: dict[Any, Any], changed: nnx.State) -> "Arguments":
        """These arguments with other `microbatches`, after some changes that `call` returned."""
        new = copy.copy(self)
        new._parts, new._rest = self._parts | parts, nnx.merge_state(self._rest, changed)
        return new

    def before(self, changed: nnx.State) -> nnx.State:
        """The present values of those variables, for a loop to carry."""
        now, paths = dict(nnx.to_flat_state(self._rest)), nnx.to_flat_state(changed).paths
        for path in (path for path in paths if path not in now):
            raise ValueError(
                f"the loss makes or changes {dotted(path[1:])}, which is new or is differentiated,"
                " so it cannot pass from one microbatch to the next. Return its value as aux."
            )
        return nnx.from_flat_state({path: now[path] for path in paths})

    def really_changed(self, changed: nnx.State) -> nnx.State:
        """`nnx.remat` and its like set every variable, most of them to the arrays that they had."""
        return nnx.filter_state(changed, _changed_since(nnx.merge_state(self._chosen, self._rest)))

    def keep(self, changed: nnx.State) -> None:
        """Writes the changes that `call` returned to the caller's own modules."""
        if not changed:
            return
        changed = self.really_changed(changed)  # Inside a scan, the caller's own cannot be set.
        try:
            for index, state in changed.items():
                nnx.update(self._nodes[index], state)
        except TraceContextError as error:
            names = ", ".join(dotted(path[1:]) for path in nnx.to_flat_state(changed).paths)
            error.add_note(
                f"The loss changes {names}, in a model from outside this scan or other transform."
                " Pass the model through it, as the carry of nnx.scan."
            )
            raise

    def gradients(self, leaves: Sequence[Any]) -> Any:
        """The gradients of `self.leaves`, in the form of the arguments that they belong to."""
        chosen, parts = self._chosen_tree.unflatten(
            value.as_gradient(leaf) for value, leaf in zip(self._values, leaves, strict=True)
        )
        for index, place in enumerate(self._places):
            parts[place] = chosen.get(index, nnx.State({}))
        grads = tuple(self._rebuild(index, parts) for index in self._filters)
        return grads[0] if self._has_one_argnum else grads

    def _rebuild(self, index: int, parts: dict[tuple[int, int], Any]) -> Any:
        tree = self._trees[index]
        return tree.unflatten(parts[index, i] for i in range(tree.num_leaves))


def _filters_by_position(argnums: Sequence[Any], args: tuple) -> dict[int, Any]:
    filters: dict[int, Any] = {}
    for argnum in argnums:
        is_filtered = isinstance(argnum, nnx.DiffState)
        index = argnum.argnum if is_filtered else argnum
        if not -len(args) <= index < len(args):
            raise TypeError(
                f"argnums has {index}, but the call has {len(args)} positional arguments."
            )
        if index % len(args) in filters:
            raise ValueError(f"argnums has {index} twice.")
        filters[index % len(args)] = argnum.filter if is_filtered else None
    return filters
