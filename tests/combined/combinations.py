"""Draws combinations of features. A new feature is one more entry of CHOICES."""

import itertools
import random

OFFLOADED = ("dram", "ssd", "dram_ssd", "ps")
# Those that rule each other out come first, so that a dead end is found early.
CHOICES = {
    "tier": ("device", "pinned_host", *OFFLOADED, "mapped"),
    "virtual": (False, True),
    "keys": (False, True),
    "device_index": (False, True),
    "holder": ("module", "collection"),
    "pack": (False, True),
    "mesh": (None, "auto 2", "explicit 3", "auto 2x2", "explicit 2x2"),
    "shard_batch": (False, True),
    "scheme": (None, "gather", "all_to_all", "blocks", "columns", "grid", "table", "replicated"),
    "form": ("lists", "spare", "matrix", "vector"),
    "mode": ("sum", "mean", "sqrtn", "max", None),
    "weights": (False, True, "payload"),
    "quantized": (None, "int8", "int4", "float8"),
    "rule": (
        *("sgd", "momentum", "adagrad", "rowwise_adagrad", "adam", "partial_rowwise_adam"),
        *("lamb", "lars", "ftrl", "from_optax", "frozen"),
    ),
    "transform": ("jit", "eager", "remat", "twice", "scan", "vmap", "clip", "dense", "accumulate"),
    "implementation": ("native", "xla", "pallas"),
    "dtype": ("float32", "bfloat16", "float16"),
    "padding": (None, "row", "outside"),
    "max_norm": (False, True),
    "scoring": (None, "top_k", "softmax", "shared_negatives", "own_negatives"),
}


def _other_than(name, *values):
    return tuple(value for value in CHOICES[name] if value not in values)


# A combination is impossible if each of an entry's choices has one of the values that it lists.
IMPOSSIBLE = [
    {"tier": ("device", "pinned_host", "mapped"), "virtual": (True,)},
    {"tier": ("mapped",), "mesh": _other_than("mesh", None), "scheme": (None,)},
    {"tier": ("mapped",), "scheme": ("columns", "grid", "table", "replicated")},
    {"tier": ("mapped",), "implementation": ("native", "xla")},
    {"tier": ("mapped",), "rule": ("from_optax",)},
    {"tier": _other_than("tier", *OFFLOADED), "device_index": (True,)},
    {"mesh": _other_than("mesh", None), "device_index": (True,)},
    {"tier": OFFLOADED, "keys": (False,)},
    {"tier": (*OFFLOADED, "mapped"), "transform": ("dense",)},
    {"tier": (*OFFLOADED, "mapped"), "scoring": ("softmax",)},
    {"holder": ("module",), "pack": (True,)},
    {"holder": ("module",), "scheme": ("table",)},
    {"mesh": (None,), "scheme": _other_than("scheme", None)},
    {"mesh": (None,), "shard_batch": (True,)},
    {"mesh": ("auto 2", "explicit 3"), "scheme": ("grid",)},
    {"form": ("vector",), "weights": (True,)},
    {"form": ("vector",), "holder": ("module",), "mode": _other_than("mode", None)},
    {"form": ("matrix",), "weights": (True,), "holder": ("collection",)},
    {"form": ("matrix",), "weights": (True,), "mode": (None,)},
    {"form": ("matrix", "vector"), "weights": ("payload",)},
    {"quantized": ("int8", "int4", "float8"), "rule": _other_than("rule", "frozen")},
]


def is_possible(chosen):
    return not any(
        entry.keys() <= chosen.keys() and all(chosen[n] in values for n, values in entry.items())
        for entry in IMPOSSIBLE
    )


def complete(chosen, in_order):
    """A whole combination that has these choices, or None. `in_order` ranks a choice's values."""
    if not is_possible(chosen):
        return None
    name = next((name for name in CHOICES if name not in chosen), None)
    if name is None:
        return {name: chosen[name] for name in CHOICES}
    options = (complete(chosen | {name: value}, in_order) for value in in_order(name, chosen))
    return next(filter(None, options), None)


def _weight(name, value, chosen):
    """What takes long to compile is drawn less often, so that thousands can be run."""
    if (name, value) == ("transform", "eager"):
        return 0.1 if chosen["mesh"] else 7
    favored = {("mesh", None): 10, ("quantized", None): 10, ("implementation", "native"): 8}
    return 0.3 if value in ("pallas", "mapped") else favored.get((name, value), 1)


def draw(seed):
    rng = random.Random(seed)

    def shuffled(name, chosen):
        return sorted(CHOICES[name], key=lambda v: rng.expovariate(_weight(name, v, chosen)))

    return complete({}, shuffled)


def pairs_of(combination):
    return map(frozenset, itertools.combinations(combination.items(), 2))


def all_pairs():
    """The longest lists come first, since they decide how many combinations are needed."""
    names = sorted(itertools.combinations(CHOICES, 2), key=lambda two: -_size(*two))
    for first, second in names:
        for values in itertools.product(CHOICES[first], CHOICES[second]):
            yield dict(zip((first, second), values, strict=True))


def _size(first, second):
    return len(CHOICES[first]) * len(CHOICES[second])


def _is_very_slow(chosen):
    """Each of these multiplies the time to compile, and no pair needs three of them."""
    slow = [
        chosen.get("mesh") is not None,
        chosen.get("transform") == "eager",
        chosen.get("implementation") == "pallas" or chosen.get("tier") == "mapped",
        chosen.get("scoring") is not None,
    ]
    return sum(slow) >= 3


def covering_all_pairs():
    """Few combinations, among which every possible pair of choices occurs."""
    covered, found = set(), []

    def most_new_pairs_first(name, chosen):
        def known(value):
            return sum(frozenset([(name, value), other]) in covered for other in chosen.items())

        # Of equals the first, which is the quickest.
        return sorted(CHOICES[name], key=lambda v: (_is_very_slow(chosen | {name: v}), known(v)))

    for pair in all_pairs():
        if frozenset(pair.items()) not in covered and (new := complete(pair, most_new_pairs_first)):
            found.append(new)
            covered.update(pairs_of(new))
    return found


def name_of(combination):
    shown = (name if value is True else value for name, value in combination.items() if value)
    return "-".join(shown).replace(" ", "")


def _with(**choices):
    return complete(choices, lambda name, _: CHOICES[name])


# These have failed, and no pair of their choices would show it.
ONCE_WRONG = [
    _with(tier="pinned_host", mesh="explicit 3", scheme=None, rule="rowwise_adagrad"),
    _with(
        tier="pinned_host",
        mesh="explicit 2x2",
        scheme="blocks",
        transform="vmap",
        scoring="softmax",
    ),
    _with(holder="collection", pack=True, shard_batch=True, scheme="table", form="vector"),
]
