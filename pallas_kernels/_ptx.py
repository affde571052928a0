"""The PTX instructions that Pallas does not offer, as MLIR for one thread."""

from collections.abc import Sequence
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


def load(array: ir.Value, indices: Sequence[ir.Value], length: int, where: ir.Value) -> ir.Value:
    """The aligned vector that starts at `array[indices]` if `where`, and otherwise zeros."""
    address, element = _address(array, indices), array.type.element_type
    bits, count, offsets = _accesses(length * utils.bytewidth(element))
    word = _integer(bits)
    names = [f"${i}" for i in range(count)]
    clear = "".join(f"mov.b{bits} {name}, 0; " for name in names)
    # "=&" keeps the results, which are cleared first, out of the operands' registers.
    kinds = ",".join([f"=&{_CONSTRAINTS[bits]}"] * count + ["l", "b"])
    words = []
    for offset in offsets:
        text = (
            f"{clear}@${count + 1} ld.global.{_suffix(bits, count)}"
            f" {{{', '.join(names)}}}, [${count}+{offset}];"
        )
        if count == 1:
            words.append(_asm(word, [address, where], text, kinds))
        else:
            loaded = _asm(
                llvm.StructType.get_literal([word] * count), [address, where], text, kinds
            )
            words += [llvm.extractvalue(word, loaded, [i]) for i in range(count)]
    return vector.bitcast(ir.VectorType.get((length,), element), vector_of(words))


def store(array: ir.Value, indices: Sequence[ir.Value], values: ir.Value, where: ir.Value) -> None:
    """Stores an aligned vector, starting at `array[indices]`, if `where`."""
    address = _address(array, indices)
    bits, count, offsets = _accesses(utils.bytewidth(values.type))
    words = elements(
        vector.bitcast(ir.VectorType.get((count * len(offsets),), _integer(bits)), values)
    )
    names = ", ".join(f"${2 + i}" for i in range(count))
    kinds = ",".join(["l", "b"] + [_CONSTRAINTS[bits]] * count)
    for i, offset in enumerate(offsets):
        text = f"@$1 st.global.{_suffix(bits, count)} [$0+{offset}], {{{names}}};"
        _asm(None, [address, where, *words[i * count : (i + 1) * count]], text, kinds)


def sum_lanes(value: ir.Value, lanes: int, members: ir.Value) -> ir.Value:
    """Adds up a float32 over the aligned group of `lanes` in the mask `members`.

    The exchange is symmetric, so every lane gets the same bits.
    """
    for step in range(lanes.bit_length() - 1):
        text = f"shfl.sync.bfly.b32 $0, $1, {1 << step}, 31, $2;"
        value = arith.addf(value, _asm(value.type, [value, members], text, "=f,f,r"))
    return value


def synchronize(members: ir.Value) -> None:
    """Waits for the lanes in the mask `members`, and orders their accesses to memory."""
    _asm(None, [members], "bar.warp.sync $0;", "r")
