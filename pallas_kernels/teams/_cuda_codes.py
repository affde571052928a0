"""Loads and decodes quantized rows, as MLIR for one lane of a team."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from jembed._core._kernel_types import GROUP, Codec
from jembed.pallas_kernels._tiling import Tiling
from jembed.pallas_kernels.teams import _ptx
from jembed.pallas_kernels.teams._ptx import Predicate

_WORD_BYTES, _WORDS_IN_A_SECTOR = 4, 8
_TWO_TO_THE_23 = 0x4B00_0000


class Lane(NamedTuple):
    tiling: Tiling
    number: ir.Value
    members: ir.Value
    first_column: ir.Value
    inside: Sequence[Predicate]
    """Whether each of its vectors is inside the row."""

    @property
    def codec(self) -> Codec:
        assert self.tiling.codec is not None
        return self.tiling.codec

    def column(self, turn: int) -> ir.Value:
        """The first of one of its vectors."""
        return arith.addi(self.first_column, _int32(turn * self.tiling.lanes * self.tiling.vector))


Words = Callable[[], tuple[list[ir.Value], list[ir.Value]]]
"""Waits for a row's loads. It returns a word for each vector, and the words of scale and bias.

For float codes, those others are one for each vector too, with its exponent in the lowest byte.
"""


def decode_rows(
    lane: Lane, table: ir.Value, rows: Sequence[ir.Value], wanted: Sequence[Predicate]
) -> list[list[ir.Value]]:
    """Each row's float32 vectors, or zeros. All rows are asked for before the first is used."""
    tiling, codec = lane.tiling, lane.codec
    has_whole_words = tiling.num_tiles == 1 and tiling.vector * codec.bits == 8 * _WORD_BYTES
    load = _load_whole_row if has_whole_words else _load_parts
    loading = [load(lane, table, *own) for own in zip(rows, wanted, strict=True)]
    decode = _decode_floats if codec.is_float else _decode_integers
    return [decode(lane, *words()) for words in loading]


def _load_whole_row(lane: Lane, table: ir.Value, row: ir.Value, where: Predicate) -> Words:
    """The team asks for each sector of the row once, the one with the scale and the bias too.

    A lane has every `lanes`-th word. Requests start at a sector's edge and a row need not, so the
    last lanes may get each of their words one request late.
    """
    lanes, num_words = lane.tiling.lanes, lane.codec.row_bytes // _WORD_BYTES
    first, is_late, most_shift = lane.number, None, 0
    address = _ptx.address_of(table, [row, arith.muli(lane.number, _int32(_WORD_BYTES))])
    if num_words > lanes >= _WORDS_IN_A_SECTOR and num_words % _WORDS_IN_A_SECTOR:
        most_shift = _WORDS_IN_A_SECTOR - math.gcd(num_words, _WORDS_IN_A_SECTOR)
        shift = arith.andi(arith.muli(row, _int32(num_words)), _int32(_WORDS_IN_A_SECTOR - 1))
        is_late = _is_below(arith.subi(_int32(lanes - 1), lane.number), shift)
        first = arith.select(is_late, arith.subi(first, _int32(lanes)), first)
        earlier = arith.subi(address, utils.c(lanes * _WORD_BYTES, address.type))
        address = arith.select(is_late, earlier, address)

    def request(turn: int) -> ir.Value:
        word = arith.addi(first, _int32(turn * lanes))
        is_certain = (turn > 0 or is_late is None) and (turn + 1) * lanes <= num_words
        inside = None if is_certain else _is_below(word, _int32(num_words))
        offset = turn * lanes * _WORD_BYTES
        return _ptx.load_words(address, offset, _WORD_BYTES, _ptx.both(inside, where))[0]

    loaded = [request(turn) for turn in range(math.ceil((num_words + most_shift) / lanes))]

    def words() -> tuple[list[ir.Value], list[ir.Value]]:
        own = loaded
        if is_late is not None:
            pairs = itertools.pairwise(loaded)
            own = [*(arith.select(is_late, late, early) for early, late in pairs), loaded[-1]]
        ends = [
            _ptx.from_lane(own[word // lanes], word % lanes, lanes, lane.members)
            for word in range(lane.codec.code_bytes // _WORD_BYTES, num_words)
        ]
        if lane.codec.is_float:
            ends = [_own_exponent(lane, ends, turn) for turn in range(lane.tiling.repeats)]
        return own[: lane.tiling.repeats], ends

    return words


def _own_exponent(lane: Lane, words: list[ir.Value], turn: int) -> ir.Value:
    """A team's vectors of one turn span at most the four groups of one word."""
    group = arith.divui(lane.column(turn), _int32(GROUP))
    word = words[min(turn * lane.tiling.lanes // GROUP, len(words) - 1)]
    return arith.shrui(word, arith.muli(arith.andi(group, _int32(3)), _int32(8)))


def _load_parts(lane: Lane, table: ir.Value, row: ir.Value, where: Predicate) -> Words:
    """For a row in several tiles, or one that is not aligned to words."""
    tiling, codec = lane.tiling, lane.codec
    per_byte = 8 // codec.bits
    codes, exponents = [], []
    for turn, inside in enumerate(lane.inside):
        column = lane.column(turn)
        address = _ptx.address_of(table, [row, arith.divui(column, _int32(per_byte))])
        size = max(1, tiling.vector // per_byte)
        codes.append((column, *_ptx.load_words(address, 0, size, _ptx.both(inside, where))))
        if codec.is_float:
            address = _ptx.address_of(table, [row, arith.divui(column, _int32(GROUP))])
            exponents += _ptx.load_words(address, codec.code_bytes, 1, _ptx.both(inside, where))
    if codec.is_float:
        return lambda: ([_widened(word) for _, word in codes], [*map(_widened, exponents)])
    start, step = _ptx.address_of(table, [row, _int32(0)]), math.gcd(codec.code_bytes, _WORD_BYTES)
    pieces = {
        at: _ptx.load_words(start, at, step, where)[0]
        for at in range(codec.code_bytes, codec.row_bytes, step)
    }

    def own_codes(column: ir.Value, word: ir.Value) -> ir.Value:
        if tiling.vector >= per_byte:
            return _widened(word)
        return arith.shrui(_widened(word), arith.muli(arith.andi(column, _int32(1)), _int32(4)))

    def word_at(first: int) -> ir.Value:
        places = range(0, _WORD_BYTES, step)
        shifted = (arith.shli(_widened(pieces[first + at]), _int32(8 * at)) for at in places)
        return functools.reduce(arith.ori, shifted)

    ends = range(codec.code_bytes, codec.row_bytes, _WORD_BYTES)
    return lambda: ([own_codes(*each) for each in codes], [*map(word_at, ends)])


def _decode_floats(lane: Lane, words: list[ir.Value], exponents: list[ir.Value]) -> list[ir.Value]:
    """As `_float8.decode`. An A100 has no instruction for float8."""
    f32, two_halves = ir.F32Type.get(), ir.VectorType.get((2,), ir.F16Type.get())

    def values(word: ir.Value, exponent: ir.Value) -> ir.Value:
        power = arith.shli(arith.andi(exponent, _int32(255)), _int32(23))
        scale, halves = arith.mulf(arith.bitcast(f32, power), utils.c(256.0, f32)), []
        # These selectors extend each of two bytes by its sign.
        for selectors in (0x9180, 0xB3A2)[: -(-lane.tiling.vector // 2)]:
            pair = arith.shli(_ptx.permute_bytes(word, word, selectors), _int32(7))
            pair = arith.andi(pair, _int32(0xBF80_BF80 - 2**32))
            halves += _ptx.elements(vector.bitcast(two_halves, _ptx.vector_of([pair])))
        own = halves[: lane.tiling.vector]
        return _ptx.vector_of([arith.mulf(arith.extf(f32, half), scale) for half in own])

    return [*map(values, words, exponents)]


def _decode_integers(lane: Lane, words: list[ir.Value], ends: list[ir.Value]) -> list[ir.Value]:
    f32, length = ir.F32Type.get(), lane.tiling.vector
    if lane.codec.bits == 8:
        scale, bias = (arith.bitcast(f32, word) for word in ends)
    else:
        halves = vector.bitcast(ir.VectorType.get((2,), ir.F16Type.get()), _ptx.vector_of(ends))
        scale, bias = (arith.extf(f32, half) for half in _ptx.elements(halves))

    def value(word: ir.Value, index: int) -> ir.Value:
        if lane.codec.bits == 4:
            word = arith.andi(arith.shrui(word, _int32(index % 2 * 4)), _int32(0x0F0F_0F0F))
            index //= 2
        # A conversion has an eighth of an addition's rate. Beside 2^23, a last bit is worth 1.
        lifted = _ptx.permute_bytes(word, _int32(_TWO_TO_THE_23), 0x7440 + index)
        code = arith.subf(arith.bitcast(f32, lifted), utils.c(2.0**23, f32))
        return llvm.intr_fma(scale, code, bias)

    return [_ptx.vector_of([value(word, index) for index in range(length)]) for word in words]


def _int32(value: int) -> ir.Value:
    return utils.c(value, _ptx.integer(32))


def _is_below(value: ir.Value, limit: ir.Value) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.ult, value, limit)


def _widened(word: ir.Value) -> ir.Value:
    return word if word.type == _ptx.integer(32) else arith.extui(_ptx.integer(32), word)
