"""Finds a table's optimizer state in a source, under its usual names or the user's."""

from collections.abc import Mapping

from jembed._blocks._table_rows import Spec
from jembed.storage.weights._names import Arrays, closest, readable, table_of

StateNames = Mapping[str, str | Mapping[str, str]]

STEP = "step"
_FIRST = "{name}.{table}.momentum1"
"""TorchRec calls a fused optimizer's first array of state this, whatever it is."""
_SQUARES = "{name}.exp_avg_sq", "{name}.{table}.exp_avg_sq", "{name}.{table}.momentum2"
_USUAL = {
    **dict.fromkeys(("accumulator", "sum_of_squares"), ("{name}.sum", _FIRST)),
    **dict.fromkeys(("velocity", "trace"), ("{name}.momentum_buffer", _FIRST)),
    **dict.fromkeys(("first_moment", "mu"), ("{name}.exp_avg", _FIRST)),
    **dict.fromkeys(("second_moment", "nu"), (*_SQUARES, "{name}.square_avg")),
    "nu_max": ("{name}.max_exp_avg_sq",),
    STEP: ("{name}.step", "{name}.iter", "{name}.{table}.iter"),
}
"""By the last part of a slot's name. The first is that of `torch.optim`, and is the one written."""


def slots_of(spec: Spec) -> dict[str, str]:
    """By the name that users know, each field of the optimizer's state."""
    return {field.partition(".")[2]: field for field in spec.optimizer_state}


def holds_squares(slot: str) -> bool:
    return _usual(slot)[0].endswith((".sum", "_sq"))


def _usual(slot: str) -> tuple[str, ...]:
    return _USUAL.get(slot.rpartition(".")[2], ("{name}." + slot,))


def check_known(state: StateNames, specs: Mapping[str, Spec]) -> None:
    slots = {slot for spec in specs.values() for slot in slots_of(spec)} | {STEP}
    for slot, given in state.items():
        if slot not in slots:
            raise ValueError(f"state has {slot!r}, but these tables have {sorted(slots)}.")
        for table in given.keys() - specs.keys() if isinstance(given, Mapping) else ():
            raise ValueError(f"state has {table!r}, but the tables are {list(specs)[:20]}.")


class StateOfTable:
    """Names the state of the model's table `name`, whose rows are the array `key`."""

    def __init__(self, name: str, key: str, state: StateNames) -> None:
        self._name, self._key = name, key
        self._table = table_of(key) or name.rpartition(".")[2]
        given = {s: own.get(name) if isinstance(own, Mapping) else own for s, own in state.items()}
        self._given = {slot: pattern for slot, pattern in given.items() if pattern is not None}

    def to_write(self, slot: str) -> str:
        return self._key.join(self._parts(self._given.get(slot, _usual(slot)[0])))

    def find_slots(self, arrays: Arrays, spec: Spec) -> dict[str, str]:
        """By field, the name of its array."""
        found: dict[str, str] = {}
        for slot, field in slots_of(spec).items():
            if (own := self.find(arrays, slot)) is None or own in found.values():
                raise ValueError(
                    f"the source has no {self.to_write(slot)!r} for the slot {slot!r} of table"
                    f" {self._name!r}. Add the optimizer's state dict to the source, name the array"
                    f" in state={{{slot!r}: ...}}, or leave the optimizer out."
                )
            found[field] = own
        if found and self._given.keys().isdisjoint(slots_of(spec)):
            for slot in _USUAL.keys() - {STEP}:
                if (own := self.find(arrays, slot)) not in (None, *found.values()):
                    raise ValueError(
                        f"the source has {own!r}, for which table {self._name!r} has no slot, so it"
                        " was trained with another rule. Use that rule, or name the slots in state."
                    )
        return found

    def find_step(self, arrays: Arrays) -> int | None:
        if (name := self.find(arrays, STEP)) is None:
            if STEP in self._given:
                raise ValueError(f"the source has no {self.to_write(STEP)!r}.")
            return None
        values = readable(arrays, name).whole().reshape(-1)
        if values.dtype.kind not in "iuf" or values.size != 1 or not float(values[0]).is_integer():
            raise ValueError(f"{name!r} is not one whole number of steps. Pass step.")
        return int(values[0])

    def find(self, arrays: Arrays, slot: str) -> str | None:
        patterns = [self._given[slot]] if slot in self._given else _usual(slot)
        for parts in map(self._parts, patterns):
            if (exact := self._key.join(parts)) in arrays:
                return exact
            if len(parts) == 2 and not parts[0]:
                found = self._ending_in(parts[1], arrays)
            else:
                found = [name for name in arrays if name.endswith(f".{exact}")]
            if len(found) > 1:
                raise ValueError(
                    f"the {slot!r} of table {self._name!r} could be {found[0]!r} or {found[1]!r}."
                    f" Say which, as in state={{{slot!r}: {{{self._name!r}: {found[0]!r}}}}}."
                )
            if found:
                return found[0]
        return None

    def _parts(self, pattern: str) -> list[str]:
        """What comes before and after each "{name}"."""
        return [part.replace("{table}", self._table) for part in pattern.split("{name}")]

    def _ending_in(self, ending: str, arrays: Arrays) -> list[str]:
        """The model's and the optimizer's names may each have a prefix of their own."""
        stems = [name.removesuffix(ending) for name in arrays if name.endswith(ending)]
        last = f".{self._key}".rpartition(".")[1:]
        alike = [name for name in arrays if f".{name}".endswith("".join(last))]
        stems_alike = [stem for stem in stems if f".{stem}".endswith("".join(last))]
        own = [
            stem
            for stem in closest(self._key, stems_alike, from_the_end=True)
            if closest(stem, alike, from_the_end=True) == [self._key]
        ]
        return [stem + ending for stem in own or self._numbered(stems, arrays)]

    def _numbered(self, stems: list[str], arrays: Arrays) -> list[str]:
        """`torch.optim` numbers its parameters, so only a shape that no other has tells them."""
        rows = arrays[self._key].shape[:1]
        as_tall = [name for name, array in arrays.items() if array.shape[:1] == rows]
        numbered = [stem for stem in stems if f".{stem}".rstrip("0123456789").endswith(".state.")]
        owners = [s for s in numbered if any(name.startswith(f"{s}.") for name in as_tall)]
        others = [n for n in as_tall if not any(n.startswith(f"{s}.") for s in numbered)]
        if owners and len(others) > 1:
            raise ValueError(
                f"the optimizer's state dict only numbers its parameters, so {owners[0]!r} may be"
                f" for any of {others[:8]}. Make it from model.named_parameters(), or name the"
                f" arrays, as in state={{slot: {{{self._name!r}: '{owners[0]}.sum'}}}}."
            )
        return owners
