"""Hashes the n-grams of tokens to rows. Tables are stored by them, so they must never change."""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._host_reports import report_if
from jembed._core._inputs import HostOrDevice, as_any_integers, as_integers, is_traced
from jembed._core._kernel_types import MAX_ROWS, NO_ROW
from jembed._ids._bad_ids import fault_record, show
from jembed._ids._bags import Numbers

_MAX_KEY = 2**63 - 1
_MAX_HEADS = 2**14
"""In all layers together. Finding their primes takes up to a few seconds."""
_WITNESSES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)
"""With these, the test of Miller and Rabin is exact below 2**64."""


@dataclasses.dataclass(frozen=True, init=False)
class NgramHasher:
    """Hashes the n-grams that end at each token to the rows of a table, as DeepSeek's Engram does.

    Each order from 2 to `max_order` has `num_heads` heads, and each head has a prime number of rows
    to itself. The ids are the same on the host and under `jit`, with or without x64. A hasher is
    immutable and hashable, so it may be an attribute of a module or a static argument. The
    arguments are kept as attributes.

    An n-gram's hash is the XOR over `k < n` of `tokens[t - k] * m[k]`, in 64 bits. A head's id is
    that hash modulo its prime, plus the primes of the layer's heads before it. A layer's `m` is
    `2 * default_rng(seed + 10007 * layer).integers(0, (2**63 - 1) // vocab_size // 2, max_order)
    + 1`.

    Args:
        vocab_size: The number of different tokens, which is less than 2³¹.
        max_order: The number of tokens in the longest n-gram, which is at least 2.
        num_heads: The number of ids for each n-gram. Two n-grams rarely share them all.
        base_size: The least number of rows of a head. The heads take the primes from here up, each
            once, by layer, then by order, and then by head.
        layers: The numbers of the layers that have a table. Each has its own hash function.
        pad_id: The token that stands before the start of a sequence or a segment.
        seed: Selects the hash functions.

    Raises:
        TypeError: If a size or a layer is not an integer.
        ValueError: If an argument is out of its range, a layer is named twice, there are more than
            16,384 heads in all, or a layer's ids would not fit in 64 bits.

    Examples:
        >>> import jembed
        >>> from flax import nnx
        >>> hasher = jembed.NgramHasher(256, max_order=3, num_heads=2, base_size=1000)
        >>> table = jembed.Embed(hasher.num_rows(0), 8, rngs=nnx.Rngs(0))
        >>> table(hasher([[72, 105, 33]], 0)).shape
        (1, 3, 4, 8)
    """

    vocab_size: int
    max_order: int
    num_heads: int
    base_size: int
    layers: tuple[int, ...]
    pad_id: int
    seed: int
    _multipliers: dict[int, list[int]] = dataclasses.field(repr=False, compare=False)
    _primes: dict[int, list[int]] = dataclasses.field(repr=False, compare=False)

    def __init__(
        self,
        vocab_size: int,
        *,
        max_order: int,
        num_heads: int,
        base_size: int,
        layers: Iterable[int] = (0,),
        pad_id: int = 0,
        seed: int = 0,
    ) -> None:
        vocab_size = _integer("vocab_size", vocab_size, 1, MAX_ROWS)
        max_order = _integer("max_order", max_order, 2)
        num_heads = _integer("num_heads", num_heads, 1)
        base_size = _integer("base_size", base_size, 1, _MAX_KEY)
        pad_id, seed = _integer("pad_id", pad_id, 0, vocab_size - 1), _integer("seed", seed, 0)
        if not isinstance(layers, Iterable):
            raise TypeError(f"layers is {layers!r}, but must list their numbers, as (1, 14) does.")
        layers = tuple(_integer("a layer", layer, 0) for layer in layers)
        if not layers or len(set(layers)) < len(layers):
            raise ValueError(f"layers is {layers}, but must name one or more layers, each once.")
        heads = (max_order - 1) * num_heads
        if heads * len(layers) > _MAX_HEADS:
            raise ValueError(
                f"the layers have {heads * len(layers):,} heads in all, but may have"
                f" {_MAX_HEADS:,}. Lower max_order or num_heads, and raise base_size for more rows."
            )
        unused = filter(_is_prime, itertools.count(base_size))
        primes = {layer: list(itertools.islice(unused, heads)) for layer in layers}
        if (most := sum(primes[layers[-1]])) > _MAX_KEY:
            raise ValueError(
                f"layer {layers[-1]} would have {most:,} rows, whose ids do not fit in 64 bits."
                " Lower base_size."
            )
        multipliers = {}
        for layer in layers:
            rng = np.random.default_rng(seed + 10007 * layer)
            halves = rng.integers(0, _MAX_KEY // vocab_size // 2, max_order, dtype=np.int64)
            multipliers[layer] = (2 * halves + 1).tolist()
        vars(self).update(
            vocab_size=vocab_size, max_order=max_order, num_heads=num_heads, base_size=base_size,
            layers=layers, pad_id=pad_id, seed=seed, _multipliers=multipliers, _primes=primes,
        )  # fmt: skip

    def num_rows(self, layer: int) -> int:
        """The number of rows that a layer's table needs.

        Args:
            layer: One of `layers`.

        Returns:
            The sum of the layer's primes.

        Raises:
            ValueError: If the hasher has no such layer.

        Examples:
            >>> import jembed
            >>> hasher = jembed.NgramHasher(
            ...     129_280, max_order=4, num_heads=8, base_size=16_000_000, layers=(1, 14)
            ... )
            >>> hasher.num_rows(1), hasher.num_rows(14)
            (384006168, 384016682)
        """
        return sum(self._primes[self._checked_layer(layer)])

    def __call__(
        self, tokens: Numbers, layer: int, segment_ids: Numbers | None = None
    ) -> HostOrDevice:
        """Gives the ids of the n-grams that end at each token.

        A token's ids depend only on the last `max_order` tokens, itself included. So a decoder
        keeps those in a window that starts out full of `pad_id`, and takes
        `hasher(window, layer)[..., -1, :]`.

        A traced token that is out of range gives a `BadIdWarning`. The n-grams that contain it get
        the id -1, which a table treats as its `out_of_range` says.

        Args:
            tokens: Integers of shape `[..., length]`, from 0 to `vocab_size - 1`.
            layer: One of `layers`, as a Python integer.
            segment_ids: Integers of the same shape, for packed sequences. A segment starts wherever
                they change, and no n-gram reaches back past its start.

        Returns:
            int32 ids of shape `[..., length, (max_order - 1) * num_heads]`, with the bigrams' heads
            first. They are a JAX array if an argument is one, and otherwise NumPy's. A layer of 2³¹
            rows or more gives NumPy's int64, for the `Keys` of an offloaded table.

        Raises:
            IndexError: If a concrete token is out of range.
            TypeError: If the tokens or the segment ids are not integers, or `layer` is traced.
            ValueError: If a shape is wrong, the hasher has no such layer, or the tokens are traced
                and the layer has 2³¹ rows or more.

        Examples:
            >>> import jembed
            >>> hasher = jembed.NgramHasher(256, max_order=3, num_heads=1, base_size=1000)
            >>> hasher([72, 105, 72, 105], 0).tolist()
            [[453, 1985], [502, 1502], [769, 1202], [502, 1442]]
            >>> hasher([72, 105, 72, 105], 0, segment_ids=[1, 1, 2, 2]).tolist()
            [[453, 1985], [502, 1502], [453, 1985], [502, 1502]]
        """
        layer, tokens = self._checked_layer(layer), as_any_integers(tokens, "tokens")
        if tokens.ndim == 0:
            raise ValueError("tokens is one number, but needs the shape [..., length].")
        segments = None if segment_ids is None else as_any_integers(segment_ids, "segment_ids")
        if segments is not None and segments.shape != tokens.shape:
            raise ValueError(
                f"segment_ids has the shape {segments.shape}, but the tokens have {tokens.shape}."
                " Give one segment id for each token."
            )
        if not is_traced(tokens):
            self._check_tokens(np.asarray(tokens))
        num_rows = self.num_rows(layer)
        if num_rows <= MAX_ROWS and (isinstance(tokens, Array) or isinstance(segments, Array)):
            # Segment ids on the host may have more bits than JAX would keep.
            continues = None if segments is None else _continues(segments)
            return _hash_on_device(self, layer, as_integers(tokens, "tokens"), continues)
        if is_traced(tokens) or is_traced(segments):
            raise ValueError(
                f"layer {layer} has {num_rows:,} rows, but ids under jit reach at most"
                f" {MAX_ROWS:,}. Hash the tokens on the host, and give the ids to an offloaded"
                " table as jembed.Keys; or lower base_size."
            )
        continues = None if segments is None else _continues(np.asarray(segments))
        ids = _hash_on_host(self, layer, np.asarray(tokens, np.int64), continues)
        return ids.astype(np.int32) if num_rows <= MAX_ROWS else ids

    def _checked_layer(self, layer: Any) -> int:
        if is_traced(layer):
            raise TypeError(
                "layer is traced, but must be a Python integer. Hash before a scan over layers, and"
                " scan over jnp.stack([hasher(tokens, layer) for layer in hasher.layers])."
            )
        if (layer := _integer("layer", layer, 0)) not in self.layers:
            raise ValueError(f"layer is {layer}, but this hasher's layers are {self.layers}.")
        return layer

    def _check_tokens(self, tokens: np.ndarray) -> None:
        if tokens.size and not 0 <= int(tokens.min()) <= int(tokens.max()) < self.vocab_size:
            at = int(((tokens < 0) | (tokens >= self.vocab_size)).argmax())
            raise IndexError(_BadToken(self.vocab_size, tokens.shape).describe(at, tokens.flat[at]))


@dataclasses.dataclass(frozen=True)
class _BadToken:
    """Tells of the first token that is out of range."""

    vocab_size: int
    shape: tuple[int, ...]

    def describe(self, position: int, token: Any) -> str:
        index = ", ".join(map(str, np.unravel_index(position, self.shape)))
        fix = "Replace padding with pad_id." if token < 0 else "Give it a larger vocab_size."
        return (
            f"the NgramHasher takes tokens from 0 to {self.vocab_size - 1:,}, but tokens[{index}]"
            f" is {token:,}. {fix}"
        )

    def __call__(self, record: Sequence[Any]) -> None:
        """Warns of the token in a `fault_record`."""
        after, low, high, _ = map(int, record)
        found = self.describe(after - 1, high << 32 | low % 2**32)
        text = f"{found} The n-grams that contain it get the id {NO_ROW}, which is no row."
        show(text, "NgramHasher")


def _integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if number < least or (most is not None and number > most):
        allowed = f"{least} or more" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} is {number:,}, but must be {allowed}.")
    return number


def _is_prime(number: int) -> bool:
    if number < 2 or any(number % witness == 0 for witness in _WITNESSES):
        return number in _WITNESSES
    twos = ((number - 1) & (1 - number)).bit_length() - 1
    odd = (number - 1) >> twos
    powers = (pow(witness, odd, number) for witness in _WITNESSES)
    return all(
        power == 1 or any(pow(power, 1 << k, number) == number - 1 for k in range(twos))
        for power in powers
    )


def _shifted(array: Any, first: Any) -> Any:
    """Each element's predecessor along the last axis."""
    if isinstance(array, Array):  # Unlike a slice, this keeps the size that a mesh divides.
        widths = [(0, 0, 0)] * (array.ndim - 1) + [(1, -1, 0)]
        return lax.pad(array, np.array(first, array.dtype), widths)
    shifted = np.full_like(array, first)
    shifted[..., 1:] = array[..., :-1]
    return shifted


def _continues(segments: Any) -> Any:
    return segments == _shifted(segments, 0)


def _histories(hasher: NgramHasher, tokens: Any, continues: Any) -> Iterable[Any]:
    """The tokens, then those one place before them, and so on for `max_order` places."""
    xp = jnp if isinstance(tokens, Array) else np
    yield tokens
    for _ in range(1, hasher.max_order):
        tokens = _shifted(tokens, hasher.pad_id)
        tokens = tokens if continues is None else xp.where(continues, tokens, hasher.pad_id)
        yield tokens


def _heads(hasher: NgramHasher, layer: int) -> tuple[np.ndarray, np.ndarray]:
    """The primes and the first rows, as `[max_order - 1, num_heads]`."""
    primes = np.array(hasher._primes[layer], np.int64).reshape(-1, hasher.num_heads)
    return primes, primes.cumsum().reshape(primes.shape) - primes


def _hash_on_host(
    hasher: NgramHasher, layer: int, tokens: np.ndarray, continues: np.ndarray | None
) -> np.ndarray:
    products = map(operator.mul, _histories(hasher, tokens, continues), hasher._multipliers[layer])
    _, *hashes = itertools.accumulate(products, operator.xor)
    primes, offsets = _heads(hasher, layer)
    ids = np.stack(hashes, axis=-1)[..., None] % primes + offsets
    return ids.reshape(*tokens.shape, primes.size)


@jax.jit(static_argnums=(0, 1))
def _hash_on_device(
    hasher: NgramHasher, layer: int, tokens: Array, continues: Array | None
) -> Array:
    """JAX may have no 64-bit integers, so a hash is its high and its low 32 bits."""
    is_bad = (tokens < 0) | (tokens >= hasher.vocab_size)
    zero = _report_first(is_bad, tokens, hasher.vocab_size)
    tokens = jnp.where(is_bad, NO_ROW, tokens).astype(np.int32)

    high = low = jnp.uint32(0)
    is_bad, orders = jnp.bool(False), []
    histories = _histories(hasher, tokens, continues)
    for earlier, multiplier in zip(histories, hasher._multipliers[layer], strict=True):
        word = earlier.astype(np.uint32)[..., None]
        upper, lower = map(np.uint32, divmod(multiplier, 2**32))
        high, low = high ^ (word * upper + _high_product(word, lower)), low ^ (word * lower)
        is_bad |= earlier[..., None] == NO_ROW
        orders.append((high, low, is_bad))

    ids = []
    shape = (hasher.max_order - 1, *[1] * tokens.ndim, hasher.num_heads)
    heads = (each.reshape(shape) for each in _heads(hasher, layer))
    for (high, low, is_bad), primes, offsets in zip(orders[1:], *heads, strict=True):
        rows = _remainder(high, low, primes).astype(np.int32) + offsets.astype(np.int32)
        ids.append(jnp.where(is_bad, NO_ROW, rows))
    return jnp.concatenate(ids, axis=-1) + zero


def _high_product(a: Array, b: Any) -> Array:
    """The high 32 bits of the product of two uint32."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def _remainder(high: Array, low: Array, primes: np.ndarray) -> Array:
    """`(high * 2**32 + low) % primes`, for primes below 2**31, without dividing."""
    modulus = primes.astype(np.uint32)

    def reduced(below_twice: Array) -> Array:
        return jnp.minimum(below_twice, below_twice - modulus)  # Too small a number wraps around.

    def times(word: Array, factor: np.ndarray) -> Array:
        # Shoup's method: this quotient is too small by at most one.
        quotient = _high_product(word, ((factor << 32) // primes).astype(np.uint32))
        return reduced(word * factor.astype(np.uint32) - quotient * modulus)

    return reduced(times(high, 2**32 % primes) + times(low, np.ones_like(primes)))


def _report_first(is_bad: Array, tokens: Array, vocab_size: int) -> Array | int:
    """A zero that must be used. Only reductions find the token, so sharded ones are not moved."""
    if tokens.size == 0:
        return 0
    places = jnp.arange(tokens.size, dtype=np.int32).reshape(tokens.shape)
    first = jnp.min(jnp.where(is_bad, places, tokens.size))
    token = jnp.sum(jnp.where(places == first, tokens, 0), dtype=tokens.dtype)
    faulty, reader = first < tokens.size, _BadToken(vocab_size, tokens.shape)
    record = fault_record(jnp.where(faulty, first, -1), token, first)
    return report_if(
        faulty, reader, record, fails=False, records=lambda words: [(reader, words)],
        summary=f"a token for the NgramHasher is not from 0 to {vocab_size - 1:,}.",
    )  # fmt: skip
