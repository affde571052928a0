"""The PTX instructions that Pallas does not offer, as MLIR for one thread."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from jembed.pallas_kernels._tiling import WIDEST_ACCESS_BYTES

_CONSTRAINTS = {16: "h", 32: "r"}


def _integer(bits: int) -> ir.Type:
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


def _address(array: ir.Value, indices: Sequence[ir.Value]) -> ir.Value:
    """The address of `array[indices]` in global memory, computed in 64 bits."""
    i64 = _integer(64)
    base = llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), utils.memref_ptr(array))
    result = llvm.ptrtoint(i64, base)
    strides, _ = array.type.get_strides_and_offset()
    for index, stride in zip(indices, strides, strict=True):
        stride_bytes = utils.c(stride * utils.bytewidth(array.type.element_type), i64)
        result = arith.addi(result, arith.muli(arith.extui(i64, index), stride_bytes))
    return result


def _accesses(num_bytes: int) -> tuple[int, int, range]:
    """The bits of a word, the words of an access and each access's offset, for `num_bytes`."""
    word_bytes, access_bytes = min(num_bytes, 4), min(num_bytes, WIDEST_ACCESS_BYTES)
    return 8 * word_bytes, access_bytes // word_bytes, range(0, num_bytes, access_bytes)


def _suffix(bits: int, count: int) -> str:
    return f"b{bits}" if count == 1 else f"v{count}.b{bits}"


def _load_words(address: ir.Value, num_bytes: int, where: ir.Value) -> list[ir.Value]:
    """The aligned bytes at `address` if `where`, and otherwise zeros, in words of 16 or 32 bits."""
    bits, count, offsets = _accesses(num_bytes)
    # No register has 8 bits, so a lone byte is extended with zeros.
    suffix, bits = ("u8", 16) if bits == 8 else (_suffix(bits, count), bits)
    word = _integer(bits)
    names = [f"${i}" for i in range(count)]
    clear = "".join(f"mov.b{bits} {name}, 0; " for name in names)
    # "=&" keeps the results, which are cleared first, out of the operands' registers.
    kinds = ",".join([f"=&{_CONSTRAINTS[bits]}"] * count + ["l", "b"])
    words = []
    for offset in offsets:
        text = (
            f"{clear}@${count + 1} ld.global.{suffix} {{{', '.join(names)}}}, [${count}+{offset}];"
        )
        if count == 1:
            words.append(_asm(word, [address, where], text, kinds))
        else:
            loaded = _asm(
                llvm.StructType.get_literal([word] * count), [address, where], text, kinds
            )
            words += [llvm.extractvalue(word, loaded, [i]) for i in range(count)]
    return words


def load(array: ir.Value, indices: Sequence[ir.Value], length: int, where: ir.Value) -> ir.Value:
    """The aligned vector that starts at `array[indices]` if `where`, and otherwise zeros."""
    element = array.type.element_type
    words = _load_words(_address(array, indices), length * utils.bytewidth(element), where)
    return vector.bitcast(ir.VectorType.get((length,), element), vector_of(words))


def _int32(value: int) -> ir.Value:
    return utils.c(value, _integer(32))


def _widened(word: ir.Value) -> ir.Value:
    return word if word.type == _integer(32) else arith.extui(_integer(32), word)


def load_codes(
    array: ir.Value, row: ir.Value, column: ir.Value, length: int, bits: int, where: ir.Value
) -> ir.Value:
    """As `load`, for codes of `bits` in a matrix of bytes. The vector is float32."""
    per_byte = 8 // bits
    address = _address(array, [row, arith.divui(column, _int32(per_byte))])
    words = [_widened(word) for word in _load_words(address, max(1, length // per_byte), where)]
    if length < per_byte:
        words[0] = arith.shrui(words[0], arith.muli(arith.andi(column, _int32(1)), _int32(bits)))
    shifted = [arith.shrui(words[i * bits // 32], _int32(i * bits % 32)) for i in range(length)]
    codes = [arith.andi(word, _int32(2**bits - 1)) for word in shifted]
    # A conversion runs at an eighth of the rate of an addition. Beside 2^23, a last bit is worth 1.
    f32 = ir.F32Type.get()
    lifted = [arith.bitcast(f32, arith.ori(code, _int32(0x4B000000))) for code in codes]
    return vector_of([arith.subf(value, utils.c(2.0**23, f32)) for value in lifted])


def load_unaligned(
    array: ir.Value, row: ir.Value, start: int, number: ir.Type, alignment: int, where: ir.Value
) -> ir.Value:
    """The `number` at `array[row, start]` in a matrix of bytes, read `alignment` at a time."""
    size, total = utils.bytewidth(number), _int32(0)
    for at in range(0, size, alignment):
        (word,) = _load_words(_address(array, [row, _int32(start + at)]), alignment, where)
        total = arith.ori(total, arith.shli(_widened(word), _int32(8 * at)))
    return arith.bitcast(number, total if size == 4 else arith.trunci(_integer(8 * size), total))


def store(array: ir.Value, indices: Sequence[ir.Value], values: ir.Value, where: ir.Value) -> None:
    """Stores an aligned vector, starting at `array[indices]`, if `where`."""
    store_at(_address(array, indices), values, where)


def store_at(address: ir.Value | int, values: ir.Value, where: ir.Value) -> None:
    """As `store`, at an address in global memory or in the host's pinned memory."""
    address = utils.c(address, _integer(64)) if isinstance(address, int) else address
    bits, count, offsets = _accesses(utils.bytewidth(values.type))
    words = elements(
        vector.bitcast(ir.VectorType.get((count * len(offsets),), _integer(bits)), values)
    )
    names = ", ".join(f"${2 + i}" for i in range(count))
    kinds = ",".join(["l", "b"] + [_CONSTRAINTS[bits]] * count)
    for i, offset in enumerate(offsets):
        text = f"@$1 st.global.{_suffix(bits, count)} [$0+{offset}], {{{names}}};"
        _asm(None, [address, where, *words[i * count : (i + 1) * count]], text, kinds)


def reduce_lanes(
    combine: Callable[[ir.Value, ir.Value], ir.Value],
    value: ir.Value,
    lanes: int,
    members: ir.Value,
) -> ir.Value:
    """Combines a float32 or an int32 over the aligned group of `lanes` in the mask `members`.

    The exchange is symmetric, so every lane gets the same bits.
    """
    kinds = "=r,r,r" if value.type == _integer(32) else "=f,f,r"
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
