"""Cuts a graph of Dynamo's around what no plan can hold, so that only that much stays with PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import fx

from burnish.capture import internals
from burnish.capture.recurrent import is_recurrent

Function = Callable[..., Sequence[Any]]


def split(module: fx.GraphModule, replace: Callable[[fx.GraphModule], Function], trains: bool = False) -> Function:
    """The graph as a function that calls what `replace` makes of each part."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
    runs = [list(run) for _, run in groupby(calls, partial(_is_foreign, trains and torch.is_grad_enabled()))]
    if len(runs) < 2 or any(map(internals.sets_a_mode, calls)):
        internals.generate_code(module)
        return replace(module)
    whole = fx.Graph()
    values: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            values[node] = whole.node_copy(node)
    for run in runs:
        part, reads, writes = _part(module, run)
        call = whole.call_function(replace(part), tuple(values[node] for node in reads))
        values |= {node: whole.call_function(operator.getitem, (call, index)) for index, node in enumerate(writes)}
    whole.node_copy(module.graph.output_node(), values.__getitem__)
    return fx.GraphModule(module, whole).forward


def _is_foreign(goes_back: bool, node: fx.Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    if isinstance(source, fx.Node) and isinstance(internals.example_of(source), tuple | list):
        return _is_foreign(goes_back, source)
    if goes_back and (internals.is_custom_function(node) or is_recurrent(node)):
        return is_recurrent(node)
    return internals.has_no_functional_form(node.target)


def _part(module: fx.GraphModule, run: list[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    attributes = {read: None for node in run for read in node.all_input_nodes if read.op == "get_attr"}
    run = [*attributes, *run]
    inside = set(run)
    reads = list(dict.fromkeys(read for node in run for read in node.all_input_nodes if read not in inside))
    writes = [node for node in run if node not in attributes and not inside.issuperset(node.users)]
    graph = fx.Graph()
    values = {node: graph.placeholder(f"read_{index}") for index, node in enumerate(reads)}
    for node, placeholder in values.items():
        placeholder.meta.update(node.meta)
    for node in run:
        values[node] = graph.node_copy(node, values.__getitem__)
    graph.output(tuple(values[node] for node in writes))
    return fx.GraphModule(module, graph), reads, writes
