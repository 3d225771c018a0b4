"""Prints a subject's plans as functions, and their launches as operators."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from burnish.core import source
from burnish.core.device import Device
from burnish.core.plan import Call, Launch, Plan, Size, Spec, Step
from burnish.core.sizes import is_size, pinned
from burnish.exchange.listing import Listing
from burnish.exchange.solution_file import quoted
from burnish.runtime import early, gpu, limits, operators, triton_worker

# A result whose strides were mispredicted then costs a copy, and not an error.
_RESPELLED = dict.fromkeys(("aten.view.default", "aten._unsafe_view.default"), "aten.reshape.default")

# `float` and `sqrt` would fix a size that torch.export is to leave open.
_FUNCTIONS = {"float": "torch.sym_float", "sqrt": "torch.sym_sqrt"}
_FUNCTIONS |= {name: f"math.{name}" for name in ("floor", "ceil", "trunc", "log2")}

Symbols = Mapping[str, str]  # the variable of each


def spec_text(spec: Spec, symbols: Symbols) -> str:
    return f"Spec({_sizes(spec.shape, symbols)}, {_sizes(spec.strides, symbols)}, {spec.dtype}, {_device(spec.device)})"


def formula_text(formula: str, symbols: Symbols) -> str:
    return f"({source.formula(formula, {**_FUNCTIONS, **symbols})})"


def function(head: str, body: Sequence[str]) -> str:
    return "\n    ".join([f"def {head}:", *body])


def _device(device: str) -> str:
    return f"torch.device({device!r})"


def _sizes(sizes: Sequence[Size], symbols: Symbols) -> str:
    return source.group([source.size(size, symbols) for size in sizes])


class Operators:
    """Equal launches share an operator, and equal kernels their source."""

    def __init__(self, device: Device, symbols: Symbols) -> None:
        self.device, self.symbols = device, symbols
        self.kernels: dict[str, str] = {}  # the variable, by its expression
        self._names: dict[tuple[str, str], str] = {}  # by the arguments of its decorator, and its launch
        self.definitions: list[str] = []

    def call(self, launch: Launch, plan: Plan, reads: Sequence[str]) -> str:
        symbols = [self.symbols[symbol.name] for symbol in plan.symbols]
        ranges = (f"range({symbol.low:d}, {symbol.high + 1:d})" for symbol in plan.symbols)
        key = arguments, fields = ", ".join([self._kernel(launch, plan), *ranges]), self._fields(launch, plan)
        if key not in self._names:
            name = self._names[key] = f"op{len(self._names)}_{re.sub('[^A-Za-z0-9_]', '', launch.kernel.name)}"
            definition = function(f"{name}({', '.join(symbols)})", ["return Launch(", fields, ")"])
            self.definitions.append(f'@kernel_operator(f"{{NAMESPACE}}::{name}", {arguments})\n{definition}')
        return f"{self._names[key]}({', '.join([*reads, *symbols])})"

    def _kernel(self, launch: Launch, plan: Plan) -> str:
        kernel = replace(launch.kernel, source=early.in_turn(launch.kernel.source))  # others' kernels may lie between
        arguments = [repr(kernel.name), quoted(kernel.source)]
        if kernel.language == "triton":
            job = gpu.job_for(replace(launch, kernel=kernel), plan, self.device)
            arguments += [repr(job.types), *(f"{key}={value!r}" for key, value in triton_worker.options(job).items())]
        expression = f"{kernel.language}_kernels.add({', '.join(arguments)})"
        return self.kernels.setdefault(expression, f"kernel_{len(self.kernels)}")

    def _fields(self, launch: Launch, plan: Plan) -> str:
        def specs(names: Sequence[str]) -> str:
            listed = "".join(f"\n            {spec_text(plan.specs[name], self.symbols)}," for name in names)
            return f"[{listed}\n        ]" if names else "[]"

        fields = {
            "reads": specs(launch.reads),
            "writes": specs(launch.writes),
            "grid": _sizes(limits.extents(launch.grid), self.symbols),
            "sizes": _sizes(launch.sizes, self.symbols),
            "zeroed": repr(tuple(map(launch.writes.index, launch.zeroed))),
            "resumed": repr(tuple(_resumed(launch))),
        }
        return "\n    ".join(f"    {key}={text}," for key, text in fields.items() if text != "()")


def _resumed(launch: Launch) -> Iterator[tuple[int, int]]:
    for new, old in launch.resumed:
        yield from ((launch.writes.index(new), at) for at, read in enumerate(launch.reads) if read == old)


class Body(Listing):
    """The last of the plan's inputs are the items of a list `held`, at these places."""

    def __init__(self, plan: Plan, definitions: Operators, held: Sequence[int] = ()) -> None:
        super().__init__(pinned(plan))
        self.plan, self._operators = plan.canonical(), definitions
        self.arguments = self.plan.inputs[: len(plan.inputs) - len(held)]
        self.aliases = {name: f"held[{at}]" for name, at in zip(self.plan.inputs[::-1], held[::-1], strict=False)}

    def lines(self) -> Iterator[str]:
        """Each value is let go after its last use."""
        plan = self.plan
        yield from self._overlap_check()
        last = {name: number for number, step in enumerate(plan.steps) for name in step.reads}
        for number, step in enumerate(plan.steps):
            yield from self.step(step)
            dead = [name for name in dict.fromkeys(step.reads) if last[name] == number and self._is_temporary(name)]
            if dead and number + 1 < len(plan.steps):
                yield f"del {', '.join(dead)}"
        yield f"results = {source.group(list(map(self.name, plan.outputs)))}"

    def step(self, step: Step) -> Iterator[str]:
        if isinstance(step, Call):
            yield from super().step(replace(step, op=_RESPELLED.get(step.op, step.op)))
        else:
            call = self._operators.call(step, self.plan, list(map(self.name, step.reads)))
            yield f"{self.targets(step, is_sequence=False) or '_'} = {call}"

    def name(self, name: str) -> str:
        return formula_text(name, self._operators.symbols) if is_size(name, self.plan) else super().name(name)

    def device(self, device: str) -> str:
        return _device(device)

    def _remark(self, names: Sequence[str]) -> str:
        return ""

    def _is_temporary(self, name: str) -> bool:
        return name in self.plan.places and name not in self.aliases and name not in self.plan.outputs

    def _overlap_check(self) -> Iterator[str]:
        """The plan was traced as if no input that it writes to shared memory with another."""
        changed = {name for step in self.plan.steps if isinstance(step, Call) for name in operators.mutated(step)}
        tensors = [name for name in self.plan.inputs if name in self.plan.specs]
        written, others = ([self.name(x) for x in tensors if (x in changed) == side] for side in (True, False))
        if written and len(tensors) > 1:
            yield f"check_apart([{', '.join(written)}], [{', '.join(others)}])"
