"""The counts of steps on which a table's training depends."""

from collections.abc import Mapping

from jembed._blocks._leaves import Leaf
from jembed.optim._state import as_step, count_like, is_count
from jembed.storage._inventory import Inventory
from jembed.storage.checkpoints._renaming import RULE_STATE, TX_STATE
from jembed.storage.weights._state_names import slots_of


def counts_of(inventory: Inventory, name: str) -> dict[str, Leaf]:
    """Those of the table's rule, and those of `tx` if that trains it."""
    starts = [f"{RULE_STATE}{name}.count", f"{RULE_STATE}{name}.slots."]
    if inventory.setups[name].get("rule") in ("tx", 'sparse="tx"'):
        starts += [TX_STATE, "optimizer.step"]
    return {
        path: leaf
        for path, leaf in inventory.arrays.items()
        if path.startswith(tuple(starts))
        and (path == "optimizer.step" or is_count(path.split("."), leaf.get()))
    }


def step_of(inventory: Inventory, name: str) -> int | None:
    return max((int(leaf.get()) for leaf in counts_of(inventory, name).values()), default=None)


def _needs_step(inventory: Inventory, name: str) -> bool:
    has_schedule = "a schedule" in inventory.setups[name].get("settings", {}).values()
    in_optax = counts_of(inventory, name).keys() - {f"{RULE_STATE}{name}.count", "optimizer.step"}
    return has_schedule or bool(in_optax) or "first_moment" in slots_of(inventory.tables[name].spec)


def new_counts(inventory: Inventory, steps: Mapping[str, int | None]) -> list[tuple[Leaf, object]]:
    """What to set for these tables' steps. None stands for a step that is not known."""
    chosen: dict[int, tuple[Leaf, int, str]] = {}
    for name, step in steps.items():
        if step is None and _needs_step(inventory, name):
            raise ValueError(
                f"the source does not say how many steps table {name!r} has taken, which its"
                " schedule or its bias correction needs. Pass step."
            )
        for leaf in counts_of(inventory, name).values() if step is not None else ():
            _, other, owner = chosen.setdefault(id(leaf.variable), (leaf, as_step(step), name))
            if other != step:
                raise ValueError(
                    f"table {owner!r} has taken {other:,} steps and {name!r} {step:,}, but here"
                    " they share one count. Pass step."
                )
    return [(leaf, count_like(leaf.get(), step)) for leaf, step, _ in chosen.values()]
