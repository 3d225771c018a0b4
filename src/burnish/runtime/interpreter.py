"""Runs Triton kernels on CPU tensors, so that they can be tested with no GPU.

`TRITON_INTERPRET` would turn the whole process over to the interpreter. Here it holds for one launch at a time.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.language import core  # noqa: F401 (`_patch_lang` patches the modules that it finds in these globals)
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from burnish.core.errors import BuildError
from burnish.runtime import ptx
from burnish.runtime.triton_worker import Job, explain, load_module

_PATCHING = threading.Lock()
_Builder = interpreter.InterpreterBuilder

# The interpreter has no libdevice. PyTorch has these functions under the same names, and a few under others.
_SAME = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod hypot "
    "isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE: dict[str, Any] = {name: getattr(torch, name) for name in _SAME.split()} | {
    "rint": torch.round,
    "nearbyint": torch.round,
    "div_rn": torch.div,
    "sqrt_rn": torch.sqrt,
    "fast_expf": torch.exp,
    "fast_logf": torch.log,
    "fast_dividef": torch.div,
}


def load(job: Job) -> Callable[..., None]:
    """A function of the grid, the tensors' addresses and the sizes."""
    try:
        kernel = getattr(load_module(job.path), job.name)
    except Exception as error:
        raise BuildError(f"Kernel {job.name} did not compile: {explain(error)}") from None
    return partial(_launch, kernel, job)


def _launch(kernel: Any, job: Job, grid: tuple[int, int, int], *values: int) -> None:
    builder = interpreter.interpreter_builder
    with _PATCHING, _interpreting():
        arguments = [_scalar(value, kind) for value, kind in zip(values, job.types, strict=True)]
        builder.set_grid_dim(*grid)
        for block in product(*map(range, grid)):
            builder.set_grid_idx(*block)
            kernel(*arguments)


def _scalar(value: int, kind: str) -> Any:
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(
        interpreter.TensorHandle(np.array([value], np.uint64 if dtype.is_ptr() else np.int64), dtype), dtype
    )


@contextmanager
def _interpreting() -> Iterator[None]:
    builder = interpreter.interpreter_builder
    with ExitStack() as stack:
        stack.callback(interpreter._patch_lang(_launch).restore)
        stack.enter_context(patch.multiple(JITFunction, __call__=_call, __get__=_bind, create=True))
        options = replace(builder.options, debug=True, sanitize_overflow=False)
        stack.enter_context(patch.multiple(builder, options=options, create_assert=_assert))
        stack.enter_context(patch.object(interpreter.ReduceOps, "generic_reduce", _reduce))
        stack.enter_context(mended())
        yield


def mended() -> ExitStack:
    """Fills the interpreter's gaps until this is closed: bfloat16, libdevice, assembly, and a clockless autotuner."""
    stack, builder = ExitStack(), interpreter.interpreter_builder
    stack.enter_context(patch.multiple(builder, binary_op=_binary, cast_impl=_cast, create_dot=_dot))
    stack.enter_context(patch.multiple(builder, create_inline_asm=_assembly, get_bf16=_bfloat16, create=True))
    stack.enter_context(np.errstate(all="ignore"))  # a GPU overflows in silence
    stack.enter_context(patch.object(Autotuner, "do_bench", staticmethod(_tie)))
    functions = {name: partial(_elementwise, function) for name, function in _LIBDEVICE.items()}
    for module in (libdevice, tl.extra.cuda.libdevice):
        stack.enter_context(patch.dict(vars(module), functions))
    return stack


def _tie(launch: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    """Every config runs, as on a GPU, and the first is chosen."""
    launch()
    return [0.0] * len(quantiles)


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    rewritten = interpreter.InterpretedFunction.rewritten_fn.get(function.fn)
    return (rewritten or interpreter.InterpretedFunction(function.fn).rewrite())(*args, **kwargs)


def _bind(function: Any, tensor: Any, owner: type) -> Any:
    """Some methods of Triton's tensors, such as `sum`, are themselves jitted functions."""
    return function if tensor is None else partial(function, tensor)


def _assert(condition: Any, message: str) -> None:
    if not condition.data.all():
        raise IndexError(message)


def _reduce(ops: Any, tiles: Sequence[Any]) -> list[Any]:
    """The interpreter would combine one element at a time. This combines neighbours, all pairs at once."""
    arrays = [tile.handle.data.ravel() if ops.axis is None else tile.handle.data for tile in tiles]
    axis = ops.axis or 0
    while (length := arrays[0].shape[axis]) > 1:
        sides = (
            ops.to_tensor(array.take(range(first, length, 2), axis), tile.dtype)
            for first in (0, 1)
            for array, tile in zip(arrays, tiles, strict=True)
        )
        combined = ops.combine_fn.fn(*sides)
        arrays = [each.handle.data for each in (combined if isinstance(combined, tuple) else [combined])]
    dims = enumerate(tiles[0].handle.data.shape)
    shape = [1 if ops.axis in (None, dim) else n for dim, n in dims if ops.keep_dims or ops.axis not in (None, dim)]
    return [ops.to_tensor(array.reshape(shape), tile.dtype) for array, tile in zip(arrays, tiles, strict=True)]


def _binary(a: Any, b: Any, operation: Any) -> Any:
    """The interpreter gives a comparison the type of its operands, and a broadcast then makes numbers of it."""
    if a.dtype.scalar == tl.bfloat16:  # it would compute on their bits
        wide = _binary(_cast(a, tl.float32), _cast(b, tl.float32), operation)
        return wide if wide.dtype == tl.int1 else _cast(wide, tl.bfloat16)
    result = _Builder.binary_op(interpreter.interpreter_builder, a, b, operation)
    truth = operation(a.data, b.data)
    return interpreter.TensorHandle(truth, tl.int1) if truth.dtype == bool else result


def _cast(source: Any, kind: Any) -> Any:
    """The interpreter holds bfloat16 as bits, and truncates on the way there."""
    if kind.scalar != tl.bfloat16:
        return _Builder.cast_impl(interpreter.interpreter_builder, source, kind)
    bits = torch.from_numpy(np.array(source.data)).bfloat16().view(torch.uint16).numpy()
    return interpreter.TensorHandle(bits, tl.bfloat16)


def _bfloat16(value: float) -> Any:
    return _cast(interpreter.interpreter_builder.get_fp32(value), tl.bfloat16)


def _dot(a: Any, b: Any, *rest: Any) -> Any:
    """It would multiply those bits."""
    return _Builder.create_dot(interpreter.interpreter_builder, _cast(a, tl.float32), _cast(b, tl.float32), *rest)


def _assembly(text: str, constraints: str, tiles: Sequence[Any], kinds: Sequence[Any], is_pure: bool, pack: int) -> Any:
    """One instruction on registers that hold neighbouring elements."""
    (kind,) = kinds
    registers = ptx.run(text, [np.ascontiguousarray(tile.data).view(np.uint32) for tile in tiles])
    result = interpreter.TensorHandle(registers.view(interpreter._get_np_dtype(kind.element_ty)), kind.element_ty)
    return SimpleNamespace(get_result=[result].__getitem__)


def _elementwise(function: Callable[..., torch.Tensor], *operands: Any) -> Any:
    tensors = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
    result = function(*(torch.from_numpy(np.array(tensor.handle.data)) for tensor in tensors)).numpy()
    dtype = tl.int1 if result.dtype == bool else tensors[0].dtype
    kind = tl.block_type(dtype, list(result.shape)) if any(tensor.type.is_block() for tensor in tensors) else dtype
    return tl.tensor(interpreter.TensorHandle(result, dtype), kind)
