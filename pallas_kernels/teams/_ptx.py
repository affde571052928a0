"""The PTX instructions that Pallas does not offer, as MLIR for one thread."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from jembed.pallas_kernels._tiling import WIDEST_ACCESS_BYTES

_CONSTRAINTS = {16: "h", 32: "r"}
Predicate = ir.Value | None
"""None is always true."""


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def _asm(result: ir.Type | None, operands: Sequence[ir.Value], text: str, kinds: str) -> Any:
    # As side effects, accesses stay in program order: loads are not moved down to their uses.
    result = ir.Type.parse("!llvm.void") if result is None else result
    return llvm.inline_asm(result, operands, text, kinds, has_side_effects=True)


def elements(values: ir.Value) -> list[ir.Value]:
    """The elements of a vector."""
    return [vector.extract(values, [], [i]) for i in range(values.type.shape[0])]


def vector_of(values: Sequence[ir.Value]) -> ir.Value:
    """A vector with these elements."""
    return vector.from_elements(ir.VectorType.get((len(values),), values[0].type), values)


def address_of(array: ir.Value, indices: Sequence[ir.Value]) -> ir.Value:
    """The address of `array[indices]` in global memory, computed in 64 bits."""
    i64 = integer(64)
    base = llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), utils.memref_ptr(array))
    result = llvm.ptrtoint(i64, base)
    strides, _ = array.type.get_strides_and_offset()
    # The column comes first, since it is the same for all the rows of a loop.
    for index, stride in reversed([*zip(indices, strides, strict=True)]):
        stride_bytes = utils.c(stride * utils.bytewidth(array.type.element_type), i64)
        result = arith.addi(result, arith.muli(arith.extui(i64, index), stride_bytes))
    return result


def both(first: Predicate, second: Predicate) -> Predicate:
    if first is None or second is None:
        return second if first is None else first
    return arith.andi(first, second)


def _accesses(num_bytes: int) -> tuple[int, int, range]:
    """The bits of a word, the words of an access and each access's offset, for `num_bytes`."""
    word_bytes, access_bytes = min(num_bytes, 4), min(num_bytes, WIDEST_ACCESS_BYTES)
    return 8 * word_bytes, access_bytes // word_bytes, range(0, num_bytes, access_bytes)


def _suffix(bits: int, count: int) -> str:
    return f"b{bits}" if count == 1 else f"v{count}.b{bits}"


def load_words(address: ir.Value, offset: int, num_bytes: int, where: Predicate) -> list[ir.Value]:
    """The aligned bytes at `address + offset` if `where`, or else zeros, in 16- or 32-bit words."""
    bits, count, offsets = _accesses(num_bytes)
    # No register has 8 bits, so a lone byte is extended with zeros.
    suffix, bits = ("u8", 16) if bits == 8 else (_suffix(bits, count), bits)
    word, names = integer(bits), [f"${i}" for i in range(count)]
    # "=&" keeps the results, which are cleared first, out of the operands' registers.
    guard, operands, kinds = "", [address], [f"=&{_CONSTRAINTS[bits]}"] * count + ["l"]
    if where is not None:
        guard = "".join(f"mov.b{bits} {name}, 0; " for name in names) + f"@${count + 1} "
        operands, kinds = [address, where], [*kinds, "b"]
    words = []
    for part in offsets:
        text = f"{guard}ld.global.{suffix} {{{', '.join(names)}}}, [${count}+{offset + part}];"
        result = word if count == 1 else llvm.StructType.get_literal([word] * count)
        loaded = _asm(result, operands, text, ",".join(kinds))
        words += (
            [llvm.extractvalue(word, loaded, [i]) for i in range(count)] if count > 1 else [loaded]
        )
    return words


def load(address: ir.Value, offset: int, kind: ir.VectorType, where: Predicate) -> ir.Value:
    """The aligned vector at `address + offset` if `where`, and otherwise zeros."""
    words = load_words(address, offset, utils.bytewidth(kind), where)
    return vector.bitcast(kind, vector_of(words))


def store(address: ir.Value | int, offset: int, values: ir.Value, where: Predicate) -> None:
    """Stores an aligned vector if `where`, in global memory or in the host's pinned memory."""
    address = utils.c(address, integer(64)) if isinstance(address, int) else address
    bits, count, offsets = _accesses(utils.bytewidth(values.type))
    words = elements(
        vector.bitcast(ir.VectorType.get((count * len(offsets),), integer(bits)), values)
    )
    names, guard = ", ".join(f"${1 + i}" for i in range(count)), [] if where is None else [where]
    kinds = ",".join(["l"] + [_CONSTRAINTS[bits]] * count + ["b"] * len(guard))
    for i, part in enumerate(offsets):
        text = f"st.global.{_suffix(bits, count)} [$0+{offset + part}], {{{names}}};"
        operands = [address, *words[i * count : (i + 1) * count], *guard]
        _asm(None, operands, f"@${count + 1} " * len(guard) + text, kinds)


def permute_bytes(low: ir.Value, high: ir.Value, selectors: int) -> Any:
    """The word of four of these two words' eight bytes, which the nibbles of `selectors` name."""
    return llvm.inline_asm(low.type, [low, high], f"prmt.b32 $0, $1, $2, {selectors};", "=r,r,r")


def from_lane(value: ir.Value, lane: int, lanes: int, members: ir.Value) -> ir.Value:
    """The int32 that one lane has, of the aligned group of `lanes` in the mask `members`."""
    text = f"shfl.sync.idx.b32 $0, $1, {lane}, {(32 - lanes) << 8 | 31}, $2;"
    return _asm(value.type, [value, members], text, "=r,r,r") if lanes > 1 else value


def reduce_lanes(
    combine: Callable[[ir.Value, ir.Value], ir.Value],
    value: ir.Value,
    lanes: int,
    members: ir.Value,
) -> ir.Value:
    """Combines a float32 or an int32 over the aligned group of `lanes` in the mask `members`.

    The exchange is symmetric, so every lane gets the same bits.
    """
    kinds = "=r,r,r" if value.type == integer(32) else "=f,f,r"
    for step in range(lanes.bit_length() - 1):
        text = f"shfl.sync.bfly.b32 $0, $1, {1 << step}, 31, $2;"
        value = combine(value, _asm(value.type, [value, members], text, kinds))
    return value


def opaque(value: ir.Value) -> ir.Value:
    """An int32 through which LLVM cannot see."""
    return _asm(value.type, [value], "mov.b32 $0, $1;", "=r,r")


def synchronize(members: ir.Value) -> None:
    """Waits for the lanes in the mask `members`, and orders their accesses to memory."""
    _asm(None, [members], "bar.warp.sync $0;", "r")
