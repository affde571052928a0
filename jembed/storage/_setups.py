"""How a table is placed and trained, in words that a checkpoint keeps for `warm_start`'s report."""

from typing import Any

import numpy as np

from jembed._core._inputs import is_traced
from jembed._tables._placement import Placement, offload_of, scheme_of
from jembed.optim._base import Rule

Setup = dict[str, Any]


def of_placement(placement: Placement | None, mesh: Any) -> Setup:
    options, scheme = offload_of(placement), scheme_of(placement)
    if options is not None:
        memory = options.backend.name.lower()
    else:
        memory = "device" if placement is None else str(placement.memory or "device")
    sharding = "none" if scheme is None else repr(scheme)
    return {
        "memory": memory,
        "sharding": sharding + f" on {mesh and dict(mesh.shape)}" * bool(mesh),
    }


def of_rule(rule: Rule | None) -> Setup:
    """None stands for the dense optimizer."""
    if rule is None:
        return {"rule": "tx"}
    setup: Setup = {"rule": repr(rule).removeprefix("jembed.optim.").partition("(")[0]}
    if arguments := getattr(getattr(rule, "scalars", None), "args", None):
        _, rate, settings = arguments
        named = {"learning_rate": rate, **settings}
        setup["settings"] = {name: _shown(value) for name, value in named.items()}
    return setup


def _shown(value: Any) -> str:
    is_number = not callable(value) and not is_traced(value) and np.ndim(value) == 0
    return f"{float(value):.7g}" if is_number else "a schedule"


def differences(old: Setup, new: Setup) -> list[str]:
    """As far as both say."""
    found = [
        f"its {part} was {old[part]}, and is {new[part]}"
        for part in ("memory", "sharding", "rule")
        if part in old and part in new and old[part] != new[part]
    ]
    if old.get("rule") == new.get("rule"):
        was, now = old.get("settings", {}), new.get("settings", {})
        changed = [name for name in now if was.get(name, now[name]) != now[name]]
        found += [f"its rule's {name} was {was[name]}, and is {now[name]}" for name in changed]
    return found
