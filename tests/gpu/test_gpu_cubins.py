"""Compiles every kernel for the H100, and some for other cards, and reads PTX and ptxas's report.

The tests run this file as a script, which does the compiling.
"""

import functools
import re
import sys
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec

from jembed import optim
from jembed._core._kernel_types import Codec, Entries, IdPolicy, Reduction, Window
from jembed.pallas_kernels import PallasKernels
from tests.gpu import absent_gpu

KERNELS = PallasKernels(interpret=False)
F32, BF16, F16 = map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16))
TABLE_ELEMENTS = 40_000_000 * 128
# Enough ids for two levels of chunks, and enough offsets for a survey.
NUM_IDS, NUM_BAGS = 5000, 150
IDS, WEIGHTS = Spec((NUM_IDS,), np.int32), Spec((NUM_IDS,), F32)

# (operation or rule, width, the table's dtype, the dtype of the output or of the gradient)
CASES = [
    ("sum", 1, F16, F32),
    ("sqrtn", 16, F32, F32),
    ("sum", 128, F32, BF16),
    ("mean", 4100, BF16, F16),
    ("max", 3, F32, F16),
    ("max", 67, BF16, BF16),
    ("max", 1024, F16, F32),
    ("copy", 64, BF16, F16),
    ("copy", 100, F32, F32),
    ("coalesce", 64, F32, F16),
    ("scatter", 67, F16, F32),
    ("scatter", 128, F32, BF16),
    ("sgd", 1, BF16, F32),
    ("momentum", 3, F16, BF16),
    ("adagrad", 16, F32, F16),
    ("rowwise_adagrad", 128, F32, F32),
    ("rowwise_adagrad", 4100, F16, F32),
    ("adam", 1024, BF16, BF16),
    ("partial_rowwise_adam", 100, F32, F32),
    ("lamb", 4100, F32, F32),
    ("lars", 67, BF16, F16),
    ("ftrl", 64, F16, F32),
]
# (operation, codec, the dtype of the output, the load of the codes)
QUANTIZED_CASES = [
    ("sum", Codec(8, 128), F32, "b32"),
    ("sum", Codec(8, 192, True), F32, "b32"),
    ("sum", Codec(4, 67), BF16, "u8"),
    ("max", Codec(4, 1024), F16, "b32"),
    ("copy", Codec(8, 30), BF16, "b16"),
]
MAIN_KERNELS = {
    **{reduction: f"jembed_pool_{reduction}" for reduction in get_args(Reduction)},
    "copy": "jembed_copy",
    "coalesce": "jembed_coalesce",
    "scatter": "jembed_scatter",
}
LOOKUPS = (*get_args(Reduction), "copy")


def name_of(case):
    return "-".join(map(str, case))


def rows_of(width):
    return min(TABLE_ELEMENTS // width, 2**31 - 1)


def compile_case(operation, width, dtype, other_dtype, codec=None, card="H100"):
    compile_for = functools.partial(absent_gpu.compile_for, card=card)
    num_rows = rows_of(width)
    table = Spec((num_rows, codec.row_bytes if codec else width), dtype)
    if operation in LOOKUPS:
        reduction = "sum" if operation == "copy" else operation
        pool = functools.partial(
            KERNELS.pool,
            policy=IdPolicy(num_rows, 0, "warn"),
            reduction=reduction,
            dtype=other_dtype,
            codec=codec,
        )
        integers = jax.dtypes.canonicalize_dtype(int)
        bags = (None, None) if operation == "copy" else (Spec((NUM_BAGS + 1,), integers), WEIGHTS)
        return compile_for(pool, table, Spec(IDS.shape, integers), *bags)

    # A gradient with an argmax takes the most registers.
    argmax = Spec((NUM_BAGS, width), np.int32)
    entries = Entries(IDS, IDS, Spec((NUM_BAGS, width), other_dtype), WEIGHTS, argmax)
    if operation == "coalesce":
        coalesce = functools.partial(KERNELS.coalesce, num_rows=num_rows)
        return compile_for(coalesce, entries)
    if operation == "scatter":
        scatter = functools.partial(KERNELS.scatter, num_rows=num_rows, dtype=dtype)
        return compile_for(scatter, entries)

    rule = getattr(optim, operation)(0.1)
    slots = tuple(Spec(table.shape[: 1 if slot.is_one_per_row else 2], F32) for slot in rule.slots)
    scalars = {name: Spec((), F32) for name in rule.scalars(jnp.int32(0))}
    seed = None if dtype == F32 else Spec((), np.uint32)
    tags = Spec((num_rows,), np.uint32) if dtype == BF16 else None

    def update(*arguments):
        window = Window(0, num_rows)
        return KERNELS.update(*arguments[:-1], rule=rule.formula, window=window, tags=arguments[-1])

    return compile_for(update, table, slots, entries, scalars, seed, tags, donate_argnums=(0, 1))


def compile_all():
    programs = {}
    for turn, case in enumerate(CASES):
        with (
            jax.enable_x64(turn % 2 == 1),
            jax.numpy_dtype_promotion("strict"),
            jax.numpy_rank_promotion("raise"),
        ):
            programs[name_of(case)] = compile_case(*case)
    for operation, codec, out, _ in QUANTIZED_CASES:
        programs[str(codec)] = compile_case(operation, codec.width, np.uint8, out, codec)
    return programs


def compile_some(card):
    cases = [case for case in CASES if case[0] in ("mean", "copy", "scatter", "adam", "ftrl")]
    programs = {name_of(case): compile_case(*case, card=card) for case in cases}
    for operation, codec, out, _ in QUANTIZED_CASES[:4]:
        programs[str(codec)] = compile_case(operation, codec.width, np.uint8, out, codec, card)
    return programs


def each_main_kernel(programs):
    for case in CASES:
        name = MAIN_KERNELS.get(case[0], "jembed_update")
        (kernel,) = (k for k in programs[name_of(case)].kernels if k.name.startswith(name))
        yield case, kernel


def check_resources(programs, card="H100"):
    kernels = [kernel for program in programs.values() for kernel in program.kernels]
    for chunk_kernel in ("jembed_long_bags", "jembed_long_runs"):
        assert any(kernel.name.startswith(chunk_kernel) for kernel in kernels)
    for kernel in kernels:
        assert f".target sm_{absent_gpu.CARDS[card].major}0" in kernel.ptx
        assert kernel.spilled_bytes == kernel.stack_bytes == 0, kernel.name
        # With more, under three blocks would fit on a multiprocessor.
        assert kernel.registers <= 168, kernel.name
        assert not re.search(r"\s(atom|red)\.", kernel.ptx), kernel.name
        # Teams branch apart, so only the barrier in Mosaic's prologue is safe.
        assert kernel.ptx.count("bar.sync") <= 1, kernel.name


def check_row_offsets_have_64_bits(programs):
    for (operation, width, dtype, _), kernel in each_main_kernel(programs):
        row_bytes = width * dtype.itemsize
        forms = [rf"(mul|mad)\.(wide\.u32|lo\.s64)\s+%rd\d+, %\w+, {row_bytes}\b"]
        if row_bytes.bit_count() == 1:
            forms.append(rf"shl\.b64\s+%rd\d+, %rd\d+, {row_bytes.bit_length() - 1};")
        assert re.search("|".join(forms), kernel.ptx), (operation, width)


def check_wide_loads_are_in_flight_together(programs):
    for (operation, width, dtype, _), kernel in each_main_kernel(programs):
        if operation in LOOKUPS and width * dtype.itemsize % 16 == 0:
            between_uses = re.split(r"(?:add|fma|mul)\S*\.f32|st\.global", kernel.ptx)
            assert max(part.count("ld.global.v4.b32") for part in between_uses) >= 4, operation


def check_tables_are_never_copied(programs):
    for case in CASES:
        operation, width, dtype, _ = case
        program = programs[name_of(case)]
        assert program.temporary_bytes < 4 * 2**20, case
        if operation not in MAIN_KERNELS:
            assert program.aliased_bytes >= rows_of(width) * width * dtype.itemsize, case


def check_quantized_rows_are_decoded_in_the_kernel(programs):
    for operation, codec, _, load in QUANTIZED_CASES:
        program = programs[str(codec)]
        (kernel,) = (k for k in program.kernels if k.name.startswith(MAIN_KERNELS[operation]))
        assert program.temporary_bytes < 4 * 2**20, codec
        assert kernel.ptx.count(f"ld.global.{load}") >= 8, codec
        assert re.search(rf"(mul|mad)\.(wide\.u32|lo\.s64)\s.*, {codec.row_bytes}\b", kernel.ptx)


def test_every_kernel_compiles_well():
    """One test, so that parallel workers do not each compile everything."""
    programs = absent_gpu.run_compiler_script(__file__)
    check_resources(programs)
    check_row_offsets_have_64_bits(programs)
    check_wide_loads_are_in_flight_together(programs)
    check_tables_are_never_copied(programs)
    check_quantized_rows_are_decoded_in_the_kernel(programs)


@pytest.mark.parametrize("card", ["A100", "B200"])
def test_other_cards_while_the_default_device_is_a_cpu(card):
    check_resources(absent_gpu.run_compiler_script(__file__, card), card)


if __name__ == "__main__":
    with absent_gpu.as_if_present():
        absent_gpu.report(compile_some(sys.argv[1]) if sys.argv[1:] else compile_all())
