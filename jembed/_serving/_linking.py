"""Traces a stored StableHLO program, with its sizes fixed and its placeholders filled in."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend import mlir as stored
from jax.extend.core import Primitive
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from jembed._serving._operations import PLACEHOLDER

Fill = Callable[[str, Sequence[Array]], Sequence[Array]]
"""Traces the call that a placeholder's text describes, on its operands."""

_Function: Any = func.FuncOp  # Its stub is that of another class.
_DTYPES = (
    bool, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64,
    jnp.bfloat16, np.float16, np.float32, np.float64,
)  # fmt: skip


class SizeError(ValueError):
    """The sizes break a constraint on the symbols."""


def portable(exported: jax.export.Exported) -> bytes:
    """Its module, without the names of source files, for as old a StableHLO as can state it."""
    needs = stablehlo.StablehloCompatibilityRequirement
    with mlir.make_ir_context() as context:
        module = stored.deserialize_portable_artifact(exported.mlir_module_serialized, context)
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)

        def serialized(requirement: Any) -> bytes:
            version = stablehlo.get_version_from_compatibility_requirement(requirement)
            return stored.serialize_portable_artifact(module, version, True)

        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return serialized(needs.MAX)
        return serialized(needs.WEEK_4)


def call(
    program: bytes, arrays: Sequence[Array], results: Sequence[Any], fill: Fill
) -> list[Array]:
    """Under `jit`. `results` are the types that the program returns for such `arrays`."""
    types = tuple(ShapedArray(each.shape, each.dtype) for each in results)
    return _linked.bind(*arrays, program=lambda: program, types=types, fill=fill)


def _lower(
    context: mlir.LoweringRuleContext, *values: Any, program: Callable, types: Any, fill: Fill
) -> Any:
    whole = context.module_context
    results = [ir.RankedTensorType.get(t.shape, mlir.dtype_to_ir_type(t.dtype)) for t in types]
    module = _with_static_shapes(program(), [value.type for value in values], results)
    name = mlir.merge_mlir_modules(whole.module, "exported", module, whole.symbol_table)
    functions: dict[tuple, str] = {}
    for old in list(_placeholders(whole.module.operation)):
        text = ir.StringAttr(old.attributes["backend_config"]).value
        kinds = [each.type for each in old.operands], [each.type for each in old.results]
        if (key := (text, str(kinds))) not in functions:
            functions[key] = _define(context, *kinds, lambda *arrays, t=text: fill(t, arrays))
        with ir.InsertionPoint(old):
            new = func.CallOp(kinds[1], ir.FlatSymbolRefAttr.get(functions[key]), [*old.operands])
        for before, after in zip(old.results, new.results, strict=True):
            before.replace_all_uses_with(after)
        old.erase()
    if "cpu" in whole.platforms:
        _keep_on_callers_thread(context)
    return func.CallOp(results, ir.FlatSymbolRefAttr.get(name), values).results


def _keep_on_callers_thread(context: mlir.LoweringRuleContext) -> None:
    """JAX hands a CPU's program to another thread, which takes longer than a small request does.

    It does not if the program has a callback. XLA removes this one, since nothing uses its result.
    """
    zero = [ShapedArray((), np.int32)]
    mlir.emit_python_callback(
        context.replace(avals_in=[], avals_out=zero), lambda: (np.int32(0),), None, [], [], zero,
        has_side_effect=False, returns_token=False,
    )  # fmt: skip


def _with_static_shapes(program: bytes, inputs: list, results: list) -> Any:
    module = stored.deserialize_portable_artifact(program, ir.Context.current)
    symbols = ir.SymbolTable(module.operation)
    inner: Any = symbols["main"]
    symbols.set_symbol_name(inner, "main_of_any_size")
    symbols.set_visibility(inner, "private")

    def cast(values: Any, types: Any) -> list:
        pairs = zip(values, types, strict=True)
        return [x if x.type == kind else stablehlo.convert(kind, x) for x, kind in pairs]

    main = _Function("main", (inputs, results), ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(block := main.add_entry_block()):
        arguments = cast(block.arguments, inner.type.inputs)
        name = ir.FlatSymbolRefAttr.get("main_of_any_size")
        func.ReturnOp(cast(func.CallOp(inner.type.results, name, arguments).results, results))
    try:
        refined = stored.refine_polymorphic_shapes(
            mlir.module_to_bytecode(module), enable_shardy=True
        )
    except jax.errors.JaxRuntimeError as error:
        # The rest is the server's own stack, which is not for its clients.
        cause = str(error).partition("\n")[0].rpartition(" error: ")[2]
        raise SizeError(f"the exported program cannot take these sizes: {cause}") from None
    return ir.Module.parse(refined)


def _placeholders(operation: Any) -> Iterator[Any]:
    for region in operation.regions:
        for each in (view.operation for block in region.blocks for view in block.operations):
            if each.name != "stablehlo.custom_call":
                yield from _placeholders(each)
            elif ir.StringAttr(each.attributes["call_target_name"]).value == PLACEHOLDER:
                yield each


def _define(context: mlir.LoweringRuleContext, inputs: list, results: list, body: Callable) -> str:
    """Adds a function to the module, and returns its name."""
    dtypes = {str(mlir.dtype_to_ir_type(np.dtype(each))): np.dtype(each) for each in _DTYPES}
    avals = (
        [ShapedArray(tuple(each.shape), dtypes[str(each.element_type)]) for each in types]
        for types in (inputs, results)
    )
    whole = context.module_context
    place = ir.InsertionPoint(whole.module.body)
    function = _Function("operation", (inputs, results), visibility="private", ip=place)
    name = ir.StringAttr(whole.symbol_table.insert(function)).value
    with ir.InsertionPoint(block := function.add_entry_block()):
        own = context.replace(avals_in=next(avals), avals_out=next(avals))
        func.ReturnOp(list(mlir.lower_fun(body, multiple_results=True)(own, *block.arguments)))
    return name


_linked = Primitive("exported_program")
_linked.multiple_results = True
_linked.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(_linked, _lower, cacheable=False)
