"""The graphs that Dynamo finds in a model, each as a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from burnish.capture import internals
from burnish.capture.convert import Inexpressible, because
from burnish.capture.dynamo import Interceptor, Scope
from burnish.capture.origins import line_of
from burnish.capture.split import Function, split
from burnish.capture.state import State
from burnish.capture.tracer import trace
from burnish.core.plan import Plan
from burnish.core.tree import is_plain_tensor


class Piece:
    """One graph. It is traced when it is first called, under the caller's own autocast and grad mode."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.eager: Function = module.forward
        self.plan: Plan | None = None
        self.obstacle = ""  # why there is no plan
        self.needs_gradients = False
        self.run: Function | None = None
        self._module = module

    def examine(self, inputs: Sequence[Any], weight_ids: set[int]) -> None:
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        self.needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        try:
            self.plan = self._trace(inputs, weight_ids)
        except Inexpressible as obstacle:
            self.obstacle = str(obstacle)

    def _trace(self, inputs: Sequence[Any], weight_ids: set[int]) -> Plan:
        results = [internals.example_of(node) for node in self._module.graph.output_node().all_input_nodes]
        if self.needs_gradients or any(getattr(result, "requires_grad", False) for result in results):
            raise Inexpressible("it records gradients")
        if odd := [value for value in inputs if not is_plain_tensor(value)]:
            raise Inexpressible(f"it reads a {type(odd[0]).__name__} that a plan cannot describe")
        weights = [position for position, tensor in enumerate(inputs) if id(tensor) in weight_ids]
        interpreter = _Interpreter(self._module)
        with because("tracing it failed"):
            return trace(interpreter.run, *inputs, weights=weights, origin=lambda: interpreter.line)


class Pieces:
    """Calls a model with each piece replaced by what `bind` makes of it."""

    def __init__(
        self, model: Callable[..., Any], frozen: bool, bind: Callable[[Piece], Function], tracing: Scope
    ) -> None:
        self.breaks: list[str] = []  # where and why the model's graph breaks
        self.interceptor = Interceptor(model, self._backend, tracing, allow_rnn=True)
        self._model, self._frozen, self._bind, self._tracing = model, frozen, bind, tracing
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
        return split(module, self._function)

    def _function(self, module: fx.GraphModule) -> Function:
        piece = Piece(module)
        self._pieces.append(piece)

        def run(*inputs: Any) -> Sequence[Any]:
            if piece.run is None:
                if not (piece.plan or piece.obstacle):
                    with self._tracing():
                        piece.examine(inputs, self._weight_ids())
                piece.run = self._bind(piece)
            return piece.run(*inputs)

        return run


class _Interpreter(fx.Interpreter):
    line = ""

    def run_node(self, node: fx.Node) -> Any:
        self.line = line_of(node.stack_trace or "")
        return super().run_node(node)
