"""Prints `call`, which checks the arguments, chooses a run and puts the results together."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import count, pairwise

from burnish.core import source
from burnish.core.errors import BurnishError
from burnish.core.sizes import Variant, typical, volume
from burnish.core.tree import Tree
from burnish.export.plans import Symbols, formula_text, function, spec_text
from burnish.export.subject import Run, Subject
from burnish.runtime.guards import Contract

_PLAIN = {f"builtins:{kind}": kind for kind in ("tuple", "list", "dict")}


def call_text(subject: Subject, symbols: Symbols) -> str:
    guard = _Guard(subject.recipe.contract, symbols)
    arguments = ", ".join(["held", *guard.tensors, *symbols.values()])
    return function("call(held, args, kwargs)", [*guard.lines, *_choice(subject.runs, arguments, symbols)])


def results_text(tree: Tree) -> str:
    """Of the tuple `results`. The model's own classes may be absent, so tuples, lists and dicts stand for them."""
    places, met = count(), dict[int, str]()

    def text(node: Tree) -> str:
        if node.kind == "tensor":
            return f"results[{next(places)}]"
        if node.kind in ("constant", "member", "again"):
            return met[node.value] if node.kind == "again" else source.literal(node.value, str)
        items, attributes = (list(map(text, nodes)) for nodes in (node.items, node.attributes.values()))
        if node.kind == "sequence":
            met[node.value] = f"[{', '.join(items)}]" if node.cls == "builtins:list" else source.group(items)
        else:
            pairs = zip(node.keys, items, strict=True) if items else zip(node.attributes, attributes, strict=True)
            met[node.value] = f"{{{', '.join(f'{source.literal(key, str)}: {item}' for key, item in pairs)}}}"
        return met[node.value]

    return text(tree)


def foreign_class(tree: Tree) -> str | None:
    return next((node.cls.partition(":")[2] for node in tree.walk() if node.cls and node.cls not in _PLAIN), None)


class _Guard:
    def __init__(self, contract: Contract, symbols: Symbols) -> None:
        if kind := foreign_class(contract.arguments):
            raise BurnishError(
                f"The bundle cannot be exported: the model takes a {kind}. An export takes tensors and constants, in "
                "tuples, lists and dicts."
            )
        self.tensors: list[str] = []
        self.lines = [f"if changed := changed_setting({_settings(contract)}):", "    raise Unfit(changed)"]
        self._symbols, self._unread = symbols, {each.size: each for each in contract.ranges}
        self._containers: dict[int, str] = {}
        args, kwargs = contract.arguments.items
        self.lines.append(f"if len(args) != {len(args.items)} or sorted(kwargs) != {sorted(kwargs.keys)!r}:")
        wanted = f"It takes {len(args.items)} arguments by position, and by name {', '.join(kwargs.keys) or 'none'}."
        self.lines.append(f"    raise Unfit({wanted!r})")
        for position, item in enumerate(args.items):
            self._value(item, f"args[{position}]", f"Argument {position}")
        for key, item in zip(kwargs.keys, kwargs.items, strict=True):
            self._value(item, f"kwargs[{key!r}]", f"Argument {key}")

    def _value(self, node: Tree, value: str, label: str) -> None:
        if node.spec:
            self.tensors.append(value)
            for dim, size in enumerate(node.spec.shape):
                if isinstance(size, str) and (each := self._unread.pop(size, None)):
                    bounds = f"{dim}, {each.low:d}, {each.high:d}, {each.step:d}"
                    self.lines.append(f"{self._symbols[each.symbol]} = steps_of({value}, {label!r}, {bounds})")
            self.lines.append(f"check_tensor({value}, {label!r}, {spec_text(node.spec, self._symbols)})")
        elif node.kind == "constant":
            self.lines.append(f"check_constant({value}, {label!r}, {source.literal(node.value, str)})")
        elif node.kind == "again":
            self.lines.append(f"if {value} is not {self._containers[node.value]}:")
            self.lines.append(f"    raise Unfit({f'{label} must be shared as it was in the example.'!r})")
        else:
            self._containers[node.value] = value
            keys = node.keys if node.kind == "mapping" else tuple(range(len(node.items)))
            self.lines.append(f"check_container({value}, {label!r}, {_PLAIN[node.cls]}, {source.literal(keys, str)})")
            for key, item in zip(keys, node.items, strict=True):
                self._value(item, f"{value}[{source.literal(key, str)}]", f"{label}[{key!r}]")


def _settings(contract: Contract) -> str:
    precision = contract.precision
    tf32 = ["cuda.matmul"] * precision.tf32_matmul + ["cudnn.conv", "cudnn.rnn"] * precision.tf32_convolution
    settings = list(contract.autocast.items()), contract.default_dtype, contract.deterministic, tf32
    return ", ".join(source.literal(setting, str) for setting in settings)


def _choice(runs: Sequence[Run], arguments: str, symbols: Symbols) -> Iterator[str]:
    """The narrowest variant that holds for the sizes, and in it the bucket that was tuned for the nearest."""
    variants: dict[Variant, list[tuple[int, int]]] = {}
    for number, run in enumerate(runs):
        if run.graph.variant is None:
            yield f"return run_{number}({arguments})"
            return
        variants.setdefault(run.graph.variant, []).append((volume(typical(run.plan.symbols)), number))
    for variant in sorted(variants, key=lambda each: math.prod(x.high - x.low + 1 for x in each.symbols)):
        bounds = [f"{symbol.low:d} <= {symbols[symbol.name]} <= {symbol.high:d}" for symbol in variant.symbols]
        yield f"if {' and '.join([*bounds, formula_text(variant.condition, symbols)])}:"
        buckets = sorted(variants[variant])
        for (size, number), (larger, _) in pairwise(buckets):
            work = " * ".join(symbols[symbol.name] for symbol in runs[number].plan.symbols) or "1"
            yield f"    if at_most({work}, {math.isqrt(size * larger)}):"
            yield f"        return run_{number}({arguments})"
        yield f"    return run_{buckets[-1][1]}({arguments})"
    yield 'raise Unfit("The model takes a path at these sizes that was not traced.")'
