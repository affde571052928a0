"""Gives what a checkpoint holds the paths that it has in a model which has changed."""

from collections.abc import Collection, Iterable, Mapping

MODEL, RULE_STATE, TX_STATE = "model.", "optimizer.table_states.", "optimizer.opt_state."


def _parts(path: str) -> tuple[str, ...]:
    return tuple(path.split(".")) if path else ()


class Renaming:
    """Each entry moves a path and all that lies under it. The longest that fits is the one used."""

    def __init__(self, rename: Mapping[str, str | None] | None) -> None:
        rename = {} if rename is None else rename
        if not isinstance(rename, Mapping) or not all(
            isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items()
        ):
            raise TypeError(
                f"rename is {rename!r}, but must map saved paths to the model's paths, or to None,"
                ' as in {"film": "item", "head": None}.'
            )
        self._entries = dict(sorted(rename.items(), key=lambda entry: -len(_parts(entry[0]))))

    def entry_for(self, path: str) -> str | None:
        parts = _parts(path)
        return next(
            (old for old in self._entries if parts[: len(_parts(old))] == _parts(old)), None
        )

    def __call__(self, path: str) -> str | None:
        if (old := self.entry_for(path)) is None:
            return path
        if (new := self._entries[old]) is None:
            return None
        return ".".join(_parts(new) + _parts(path)[len(_parts(old)) :])

    def sources(self, saved: Collection[str], found: Collection[str]) -> dict[str, str]:
        """The saved path for each of the model's that has one. Raises for a mistaken entry."""
        for old, new in self._entries.items():
            moved = [self(path) for path in saved if self.entry_for(path) == old]
            if not moved:
                raise ValueError(f"rename has {old!r}, but the checkpoint has {_listed(saved)}")
            if new is not None and not any(path in found for path in moved):
                raise ValueError(
                    f"rename would make {moved[0]!r} of {old!r}, but the model has {_listed(found)}"
                )
        sources: dict[str, str] = {}
        for path in saved:
            if (new := self(path)) in sources:
                raise ValueError(
                    f"rename leaves both {sources[new]!r} and {path!r} for {new!r}. Map one to None"
                )
            if new is not None and new in found:
                sources[new] = path
        return sources


def split_mirror(name: str, parameters: Collection[str]) -> tuple[str, str | None]:
    """An array of optax's state as its moment, and the path of the parameter that it is for."""
    parts = _parts(name.removeprefix(TX_STATE))
    for cut in range(len(parts)):
        if (parameter := ".".join(parts[cut:])) in parameters and cut:
            return ".".join(parts[:cut]), parameter
    return ".".join(parts), None


def _listed(paths: Iterable[str]) -> str:
    names = sorted(paths)
    return (
        "only " + ", ".join(map(repr, names[:8])) + f" and {len(names) - 8} more" * (len(names) > 8)
    )
