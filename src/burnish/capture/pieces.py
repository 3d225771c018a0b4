"""The graphs that Dynamo finds in a model, each as a plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from burnish.capture import internals
from burnish.capture.checkpoints import with_plain_checkpoints
from burnish.capture.convert import Inexpressible, because
from burnish.capture.dynamo import ALL_SIZES_VARY, Interceptor, Scope
from burnish.capture.joint import trace_joint
from burnish.capture.origins import line_of
from burnish.capture.recurrent import is_recurrent, whole_under_dynamo
from burnish.capture.split import Function, split
from burnish.capture.state import State
from burnish.capture.tracer import trace
from burnish.capture.varying import trace_varying
from burnish.core.garbage import not_collecting
from burnish.core.joint import Joint
from burnish.core.plan import Plan, Size, Spec, Symbol, digest
from burnish.core.sizes import Variant
from burnish.core.tree import is_plain_tensor


class Piece:
    """One graph. It is traced when it is first called, under the caller's own autocast and grad mode.

    Where sizes vary it has no `plan`, but one for each variant that is asked for. In training, one that
    needs gradients has a `joint` in its place.
    """

    def __init__(self, module: fx.GraphModule, tracing: Scope = nullcontext) -> None:
        self.eager: Function = module.forward
        self.plan: Plan | None = None
        self.joint: Joint | None = None
        self.obstacle = ""  # why there is no plan
        self.needs_gradients = self.is_examined = False
        self.run: Function | None = None
        self.traces: dict[tuple[Any, ...], tuple[Plan, Variant]] = {}
        self._module, self._tracing = module, tracing
        self._weights: list[int] = []  # positions among the tensors

    @property
    def examples(self) -> list[Any]:
        """Dynamo's stand-ins for the inputs."""
        return [internals.example_of(node) for node in self._module.graph.find_nodes(op="placeholder")]

    @cached_property
    def outline(self) -> str:
        """Enough to know it again in another process, where a mistake costs only speed."""
        calls = [node.target for node in self._module.graph.nodes if node.op.startswith("call_")]
        return digest([getattr(target, "__name__", target) for target in calls])

    @property
    def numbers(self) -> list[int]:
        """The positions of the results that are sizes. A plan returns each as the width of an empty tensor."""
        results: Any = self._module.graph.output_node().args[0]
        return [at for at, node in enumerate(results) if isinstance(internals.example_of(node), torch.SymInt | int)]

    def examine(self, inputs: Sequence[Any], weight_ids: set[int], sizes_vary: bool, trains: bool) -> None:
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        self.needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        self._weights = [position for position, tensor in enumerate(tensors) if id(tensor) in weight_ids]
        try:
            if not (trains and self.needs_gradients):
                self._require_no_gradients()
            _require_plain([value for value in inputs if not (sizes_vary and type(value) is int)])
            if self.needs_gradients:
                self._require_no_recurrence()
                with self._tracing(), because("tracing its backward pass failed"):
                    self.joint = trace_joint(self._module, inputs, self._weights)
            elif not sizes_vary:
                interpreter = _Interpreter(self._module)
                with self._tracing(), because("tracing it failed"):
                    self.plan = trace(interpreter.run, *inputs, weights=self._weights, origin=lambda: interpreter.line)
        except Inexpressible as obstacle:
            self.obstacle = str(obstacle)
        self.is_examined = True

    def traced(self, inputs: tuple[Spec | Size, ...], symbols: tuple[Symbol, ...]) -> tuple[Plan, Variant]:
        """May raise Inexpressible."""
        interpreter, numbers = _Interpreter(self._module), self.numbers

        def run(*values: Any) -> list[Tensor]:
            results = interpreter.run(*values)
            return [torch.empty(0, result) if at in numbers else result for at, result in enumerate(results)]

        with internals.compiling():
            if (inputs, symbols) not in self.traces:
                with self._tracing(), because("tracing it failed"):
                    plan, variant = trace_varying(run, inputs, symbols, self._weights, lambda: interpreter.line)
                self.traces[inputs, symbols] = plan, replace(variant, inputs=inputs)
        return self.traces[inputs, symbols]

    def _require_no_gradients(self) -> None:
        results = [internals.example_of(node) for node in self._module.graph.output_node().all_input_nodes]
        if self.needs_gradients or any(getattr(result, "requires_grad", False) for result in results):
            raise Inexpressible("it records gradients")

    def _require_no_recurrence(self) -> None:
        parts = [part for part in self._module.modules() if isinstance(part, fx.GraphModule)]
        if any(is_recurrent(node) for part in parts for node in part.graph.nodes):
            raise Inexpressible("it needs the gradients of a recurrent layer")


def _require_plain(inputs: Sequence[Any]) -> None:
    if odd := [value for value in inputs if not is_plain_tensor(value)]:
        raise Inexpressible(f"it reads a {type(odd[0]).__name__} that a plan cannot describe")


class Pieces:
    """Calls a model with each piece replaced by what `bind` makes of it."""

    def __init__(
        self,
        model: Callable[..., Any],
        frozen: bool,
        bind: Callable[[Piece], Function],
        tracing: Scope,
        sizes_vary: bool = False,
        trains: bool = False,
    ) -> None:
        @contextmanager
        def converting() -> Iterator[None]:
            # Dynamo fails if what it has read through a weak reference is gone when it writes the guard.
            whole = nullcontext() if trains and torch.is_grad_enabled() else whole_under_dynamo()
            with tracing(), internals.every_size_apart(), not_collecting(), whole:
                yield

        self.breaks: list[str] = []  # where and why the model's graph breaks
        settings: dict[str, Any] = ALL_SIZES_VARY if sizes_vary else {}
        self.interceptor = Interceptor(model, self._backend, converting, allow_rnn=True, **settings)
        self._model, self._frozen, self._bind, self._tracing = model, frozen, bind, tracing
        self._sizes_vary, self._trains = sizes_vary, trains
        self._pieces: list[Piece] = []

    def rebind(self, bind: Callable[[Piece], Function]) -> None:
        self._bind = bind
        for piece in self._pieces:
            piece.run = None

    def _weight_ids(self) -> set[int]:
        """One graph cannot tell whether another writes to a buffer, so only parameters are frozen."""
        held = State(self._model).tensors.values()
        return {id(tensor) for tensor in held if isinstance(tensor, torch.nn.Parameter) or not self._frozen}

    def _backend(self, module: fx.GraphModule, _: Sequence[Any]) -> Function:
        if found := internals.graph_break(module):
            file, line, reason = found
            self.breaks.append(f"{Path(file).name}:{line} ({reason})")
        return split(with_plain_checkpoints(module) if self._trains else module, self._function, self._trains)

    def _function(self, module: fx.GraphModule) -> Function:
        piece = Piece(module, self._tracing)
        self._pieces.append(piece)

        def run(*inputs: Any) -> Sequence[Any]:
            if piece.run is None:
                with internals.compiling():
                    if not piece.is_examined:
                        piece.examine(inputs, self._weight_ids(), self._sizes_vary, self._trains)
                piece.run = self._bind(piece)
            return piece.run(*inputs)

        return run


class _Interpreter(fx.Interpreter):
    line = ""

    def run_node(self, node: fx.Node) -> Any:
        self.line = line_of(node.stack_trace or "")
        return super().run_node(node)
