"""A graph of Dynamo's takes weights, tensors and numbers alike. Here it becomes a model that `optimize` can take."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from burnish.backend import internals
from burnish.backend.varying import Varying, expression_of
from burnish.capture.checkpoints import with_plain_checkpoints
from burnish.capture.internals import example_of, tree_map_only
from burnish.capture.origins import keep_origins
from burnish.core.tree import is_plain_tensor


class Graph:
    """Made while Dynamo compiles, under the caller's grad mode. Inputs are known by their positions.

    The sizes that are `varying` stay so in its model. Any others, and all `numbers`, are constants there.
    """

    def __init__(self, module: fx.GraphModule, varying: Varying | None) -> None:
        self.eager, self.varying = with_plain_checkpoints(module).forward, varying
        self._module = module
        self._inputs = inputs = list(module.graph.find_nodes(op="placeholder"))
        sizes, symbols = varying.sizes if varying else {}, [expression_of(example_of(node)) for node in inputs]
        self._sizes = {position: sizes[symbol].places[0] for position, symbol in enumerate(symbols) if symbol in sizes}
        self.numbers = [at for at, node in enumerate(inputs) if _is_number(node) and at not in self._sizes]
        self._held = {position for position, node in enumerate(inputs) if internals.is_held(node)}
        self._pinned = [at for at, node in enumerate(inputs) if not varying and any(map(_varies, _tensors(node)))]
        self.records_gradients = _records_gradients(module.graph)
        modes = [node.args[0] for node in module.graph.nodes if internals.sets_grad_mode(node)]
        self.closing_grad_mode = bool(modes[-1]) if modes else torch.is_grad_enabled()

    def signature(self, inputs: Sequence[Any]) -> Hashable:
        """All that Dynamo's guards leave open. As text, NaN equals itself and -0.0 differs from 0.0."""
        numbers = [repr(_number_in(inputs[position])) for position in self.numbers]
        return (*numbers, *[(inputs[position].shape, inputs[position].stride()) for position in self._pinned])

    def arguments(self, weights: Collection[int]) -> list[int]:
        others = {*weights, *self.numbers, *self._sizes}
        return [position for position in range(len(self._inputs)) if position not in others]

    def weights(self, inputs: Sequence[Any]) -> list[int]:
        return [position for position, value in enumerate(inputs) if is_plain_tensor(value) and position in self._held]

    def model(self, inputs: Sequence[Any], weights: Collection[int]) -> fx.GraphModule:
        """It takes the `arguments`, and leaves the grad mode alone unless it records gradients.

        It holds aliases of the weights, so that it sees their values and yet lets the user's own tensors die.
        """
        graph, parts = fx.Graph(), nn.Module()
        values: dict[fx.Node, Any] = {}
        for position in self.arguments(weights):
            values[self._inputs[position]] = graph.placeholder(f"input_{position}")
        for position in weights:
            name, alias = f"weight_{position}", inputs[position].detach()
            alias.requires_grad_(self.records_gradients and inputs[position].requires_grad)
            is_parameter = isinstance(inputs[position], nn.Parameter)
            setattr(parts, name, nn.Parameter(alias, alias.requires_grad) if is_parameter else nn.Buffer(alias))
            values[self._inputs[position]] = graph.get_attr(name)
        for position in self.numbers:
            node, number = self._inputs[position], _number_in(inputs[position])
            values |= dict.fromkeys(node.users if isinstance(inputs[position], Tensor) else [node], number)
        for position, (argument, dim) in self._sizes.items():
            values[self._inputs[position]] = graph.call_method("size", (values[self._inputs[argument]], dim))
        for node in self._module.graph.nodes:
            is_dropped = internals.sets_grad_mode(node) and not self.records_gradients
            if node.op != "placeholder" and node not in values and not is_dropped:
                values[node] = copy = graph.node_copy(node, values.__getitem__)
                copy.meta = {"stack_trace": node.stack_trace}
                if node.op in ("get_attr", "call_module"):
                    copy.target = copy.name
                    setattr(parts, copy.name, attrgetter(node.target)(self._module))
        results: Any = graph.output_node().args[0]
        apart = self.varying.numbers if self.varying else {}
        graph.output_node().args = (tuple(None if at in apart else result for at, result in enumerate(results)),)
        model = keep_origins(fx.GraphModule(parts, graph).eval())
        del type(model).__call__  # FX's own prints a traceback at each failure, even at a size that is only being tried
        return model


def _varies(tensor: Tensor) -> bool:
    return not all(isinstance(size, int) for size in (*tensor.shape, *(() if tensor.is_sparse else tensor.stride())))


def _number_in(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _is_number(placeholder: fx.Node) -> bool:
    if internals.is_wrapped_float(placeholder):
        return all(user.target == "item" for user in placeholder.users)
    return isinstance(example_of(placeholder), torch.SymInt | torch.SymFloat | torch.SymBool)


def _records_gradients(graph: fx.Graph) -> bool:
    """Weights that need gradients do not tell: the model may switch them off itself, or on."""
    inputs = [tensor for node in graph.find_nodes(op="placeholder") for tensor in _tensors(node)]
    ignored = set() if torch.is_grad_enabled() else set(map(id, inputs))
    tensors = (tensor for node in graph.nodes for tensor in _tensors(node) if id(tensor) not in ignored)
    given = set(map(id, inputs))
    return any(tensor.grad_fn is not None or (id(tensor) not in given and _is_new_leaf(tensor)) for tensor in tensors)


def _is_new_leaf(tensor: Tensor) -> bool:
    """A view of a weight says that it needs gradients even under `no_grad`."""
    return tensor.requires_grad and not internals.is_view(tensor)


def _tensors(node: fx.Node) -> Iterator[Tensor]:
    found: list[Tensor] = []
    tree_map_only(Tensor, found.append, example_of(node))
    return iter(found)
