"""Everything that capture needs from PyTorch's private modules."""

from __future__ import annotations

import copy
import inspect
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any
from unittest.mock import patch

import sympy
import torch
import torch._dynamo
from torch import Tensor, fx
from torch._decomp import get_decompositions
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as config
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.convert_frame import has_tensor_in_frame as has_tensor_in_frame
from torch._dynamo.source import ConstantSource
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._ops import HigherOrderOperator, OpOverloadPacket
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.fx.experimental.symbolic_shapes import ShapeEnv as ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._sympy.printers import PythonPrinter

from burnish.core.plan import Symbol

Scope = Callable[[], AbstractContextManager[Any]]

_RESAMPLINGS = (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
)


def symbolic_size(shapes: ShapeEnv, symbol: Symbol) -> torch.SymInt:
    source = ConstantSource(symbol.name)
    variable = shapes.create_symbol(symbol.typical, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
    shapes.constrain_symbol_range(variable, symbol.low, symbol.high)
    size = shapes.create_symintnode(variable, hint=symbol.typical)
    assert isinstance(size, torch.SymInt)
    return size


def variable_of(size: torch.SymInt) -> Any:
    """Its SymPy expression as it was made, whatever has been learnt about it since."""
    return size.node._expr


def hint(size: Any) -> int:
    """A size's value in the call that is being traced. Unlike `int`, this does not tie the trace to that value."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def holds(shapes: Any, relation: Any) -> bool:
    """At the sizes that are being traced. Unless the ranges settle it, the answer becomes a guard."""
    return bool(relation if relation in (sympy.true, sympy.false) else shapes.evaluate_expr(relation))


def as_python(expression: Any, names: Mapping[Any, str]) -> str:
    renamed = expression.xreplace({variable: sympy.Symbol(name, integer=True) for variable, name in names.items()})
    return re.sub(r"math\.|torch\._?sym_", "", PythonPrinter().doprint(renamed))


@contextmanager
def following_sizes() -> Iterator[None]:
    """The dispatcher that symbolic sizes need. Left alone, it would spell `interpolate` as lookups by floats."""
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    with ExitStack() as patches:
        for name in _RESAMPLINGS:
            packet = getattr(torch.ops.aten, name)
            whole = {key: kernel for key, kernel in packet.default.py_kernels.items() if key not in keys}
            by_factors = packet.vec.py_kernels | dict.fromkeys(keys, partial(_resampled, packet.default))
            for operator, kernels in ((packet.default, whole), (packet.vec, by_factors)):
                patches.callback(operator._dispatch_cache.clear)
                patches.enter_context(patch.dict(operator.py_kernels, kernels, clear=True))
                operator._dispatch_cache.clear()
        with enable_python_dispatcher():
            yield


def _resampled(operator: OpOverload, x: Tensor, size: Any, *rest: Any) -> Tensor:
    *corners, factors = rest
    return operator(x, upsample_compute_output_size(x.shape, size, factors), *corners, *(factors or ()))


def every_size_apart() -> AbstractContextManager[Any]:
    """By default Dynamo takes sizes that happen to be equal for one."""
    return shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]


@contextmanager
def marked_dynamic(dims: Sequence[tuple[Tensor, int]]) -> Iterator[None]:
    """Marks are attributes, which must not stay on the user's tensors."""
    before = [(tensor, copy.copy(vars(tensor))) for tensor, _ in dims]
    try:
        for tensor, dim in dims:
            vars(tensor).update({name: copy.copy(value) for name, value in vars(tensor).items() if "dynamo" in name})
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        yield
    finally:
        for tensor, attributes in before:
            vars(tensor).clear()
            vars(tensor).update(attributes)


def was_written(tensor: Tensor) -> bool:
    return torch._functionalize_has_data_mutation(tensor.elem)  # type: ignore[attr-defined]


def was_reshaped(tensor: FunctionalTensor) -> bool:
    """Whether an in-place operator changed its sizes, its strides or its storage."""
    moved = torch._functionalize_was_storage_changed(tensor.elem)
    return moved or torch._functionalize_has_metadata_mutation(tensor.elem)


def decompositions(operators: Sequence[OpOverload]) -> Any:
    return get_decompositions(operators)


def version_of(tensor: Tensor) -> int:
    return tensor._version


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


@contextmanager
def for_backward_tracing() -> Iterator[None]:
    """Autograd stays on this thread, and neither the caller's hooks nor autocast's cache meet a fake tensor."""
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with without_saved_tensor_hooks(), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Such as those of a checkpoint that the caller is in, which counts what is saved."""
    autograd: Any = torch._C._autograd
    hooks = []
    while top := autograd._top_saved_tensors_default_hooks(True):
        hooks.append(top)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pack, unpack in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(pack, unpack)


def is_checkpoint(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "tag_activation_checkpoint"


def is_custom_function(node: fx.Node) -> bool:
    """Whether it applies one of the user's `autograd.Function`s."""
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "autograd_function_apply"


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share a storage, fake and empty ones too."""
    return tensor.untyped_storage()._cdata


@contextmanager
def compiling() -> Iterator[None]:
    """Around a trace, which patches PyTorch for all threads.

    Libraries ask `torch.compiler.is_compiling()` before they look at a tensor's values. And unless it is true, Dynamo
    takes another thread's call meanwhile for a part of the trace, and raises.
    """
    with compile_lock, patch.object(torch.compiler, "_is_compiling_flag", True):
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """`torch.backends.cudnn.flags` would reset all of the other flags meanwhile."""
    before = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before)


class BeforeWrites(TorchDispatchMode):
    """Shows each tensor to `notify` just before an operator writes to it. `count` hears of every operator."""

    supports_higher_order_operators = True

    def __init__(self, notify: Callable[[Tensor], None], count: Callable[[], None]) -> None:
        super().__init__()
        self._notify, self._count = notify, count

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._count()
        kwargs = kwargs or {}
        for position, parameter in enumerate(func._schema.arguments if isinstance(func, OpOverload) else ()):
            is_written = parameter.alias_info is not None and parameter.alias_info.is_write
            if is_written or parameter.name.startswith("running_"):  # batch norm's schema does not own up
                value = args[position] if position < len(args) else kwargs.get(parameter.name)
                for tensor in value if isinstance(value, list | tuple) else [value]:
                    self._notify(tensor)
        return func(*args, **kwargs)


def has_no_functional_form(target: Any) -> bool:
    """True of control flow, of the user's Triton kernels, and of custom operators that write to an argument."""
    if isinstance(target, OpOverloadPacket):
        return any(has_no_functional_form(getattr(target, name)) for name in target.overloads())
    if isinstance(target, OpOverload):
        return target.namespace != "aten" and target._schema.is_mutable
    return isinstance(target, HigherOrderOperator)


def sets_a_mode(node: fx.Node) -> bool:
    """Whether it enters or leaves a block such as `no_grad` or `autocast`."""
    return getattr(node.target, "__name__", "").startswith(("_enter_", "_exit_", "_set_", "_vmap_", "_grad_"))


def generate_code(module: fx.GraphModule) -> None:
    """Until then its `forward` is a stub, which prints a traceback of its own at each failure."""
    _LazyGraphModule.force_recompile(module)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def graph_break(module: fx.GraphModule) -> tuple[str, int, str] | None:
    """The file, line and cause of the break that ended a graph."""
    ending: Any = getattr(module, "compile_subgraph_reason", None)
    if ending is None or not ending.graph_break or not ending.user_stack:
        return None
    place = ending.user_stack[-1]
    return place.filename, place.lineno, ending.reason.strip().partition("\n")[0]


def intercepted(
    function: Callable[..., Any], backend: Callable[..., Any], gate: Callable[[Any, Callable[[], Any]], Any]
) -> Callable[..., Any]:
    """As `torch.compile`, except that each frame is converted only if `gate(frame, convert)` does so."""
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    options: dict[str, Any] = {"isolate_recompiles": True} if can_isolate else {}
    context: Any = torch._dynamo.optimize(backend, **options)
    if hasattr(context, "callback"):  # it has none when the user has switched Dynamo off
        convert = context.callback._torchdynamo_orig_backend

        def gated(frame: Any, *args: Any, **kwargs: Any) -> Any:
            return gate(frame, partial(convert, frame, *args, **kwargs))

        gated._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]  # how Dynamo tells whose entry is whose
        # Inside DistributedDataParallel, Dynamo would cut the graph at its buckets, into ones that were never tuned.
        gated._clone_with_backend = lambda _: gated  # type: ignore[attr-defined]
        context.callback._torchdynamo_orig_backend = gated
    return context(function)


def forget(code: CodeType) -> None:
    with compile_lock:
        torch._dynamo.eval_frame.reset_code(code)


def run_as_it_is() -> ConvertFrameReturn:
    """Tells Dynamo to leave this one frame alone, with all that it calls."""
    return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)


def start_further_in() -> ConvertFrameReturn:
    """Tells Dynamo to leave this code alone for good, and to look at what it calls."""
    return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))


@contextmanager
def quiet() -> Iterator[None]:
    """Dynamo advises on settings that are not the user's to make here. What TORCH_LOGS asks for still appears."""
    log = logging.getLogger("torch._dynamo")
    level = log.level
    log.setLevel(logging.ERROR if log.getEffectiveLevel() == logging.WARNING else level)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)


def inductor_settings(mode: str, settings: Mapping[str, Any]) -> AbstractContextManager[Any]:
    from torch._inductor import config, list_mode_options

    return config.patch(list_mode_options(mode) | dict(settings))


@contextmanager
def measuring_inside(measuring: Scope) -> Iterator[None]:
    """Inductor times kernels inside this scope: all the choices for one matmul in a single stay."""
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    def inside(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with measuring():
            return function(*args, **kwargs)

    def scoped(owner: Any, name: str) -> AbstractContextManager[Any]:
        return patch.object(owner, name, staticmethod(partial(inside, getattr(owner, name))))

    with scoped(benchmarker, "benchmark_gpu"), scoped(AlgorithmSelectorCache, "benchmark_in_current_process"):
        yield


def inductor(module: fx.GraphModule, inputs: Sequence[Any], mode: str, settings: Mapping[str, Any]) -> Any:
    return torch._TorchCompileInductorWrapper(mode, dict(settings), False)(module, inputs)
