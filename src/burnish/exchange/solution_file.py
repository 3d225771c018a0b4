"""A plan as a solution: the text that an agent starts from."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import count

from burnish.core.plan import Launch, Plan, Spec, Step
from burnish.core.solution import Solution
from burnish.exchange.listing import ATEN, Listing, is_contiguous, numbers, sizes
from burnish.exchange.rolling import body

# Tensor descriptors need memory at each launch, which Triton leaves to the program.
_ALLOCATOR = 'triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8, device="cuda"))'


def solution_of(plan: Plan) -> Solution:
    listing = _WithLaunches(plan)
    module, definitions = listing.module("ModelNew", body(listing)), listing.definitions
    head = "\n".join(sorted(definitions.imports, key=lambda line: (line.startswith("from"), line)))
    return Solution("\n\n\n".join([f"{head}\n\n{ATEN}", *definitions.texts.values(), module]) + "\n")


class _WithLaunches(Listing):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.definitions = _Definitions()

    def step(self, step: Step) -> Iterator[str]:
        return self._launch(step) if isinstance(step, Launch) else super().step(step)

    def _launch(self, launch: Launch) -> Iterator[str]:
        kernel, function, resumed = launch.kernel, self.definitions.add(launch), dict(launch.resumed)
        for name in launch.writes:
            fresh = self._allocation(self.plan.specs[name], name in launch.zeroed)
            yield f"{name} = {self.name(resumed[name])}.clone()" if name in resumed else f"{name} = {fresh}"
        grid = sizes(launch.grid if isinstance(launch.grid, tuple) else [launch.grid])
        arguments = ", ".join([*map(self.name, launch.tensors), *map(str, numbers(launch.sizes))])
        match kernel.language:
            case "triton":
                limit = f", maxnreg={kernel.registers}" * bool(kernel.registers)
                yield f"{function}[{grid}]({arguments}, num_warps={kernel.warps}, num_stages={kernel.stages}{limit})"
            case "cuda":
                yield f"{function}[{grid}, {sizes(kernel.block)}, {kernel.shared_bytes}]({arguments})"
            case "cpp":
                yield f"{function}({arguments})"

    def _allocation(self, spec: Spec, is_zeroed: bool) -> str:
        place = f"dtype={spec.dtype}, device={self.device(spec.device)}"
        if is_contiguous(spec):
            return f"torch.{'zeros' if is_zeroed else 'empty'}({sizes(spec.shape)}, {place})"
        return f"torch.empty_strided({sizes(spec.shape)}, {sizes(spec.strides)}, {place}){'.zero_()' * is_zeroed}"


class _Definitions:
    """Each kernel is a module of its own. In one file they share what is equal, and are renamed where they clash."""

    def __init__(self) -> None:
        self.imports = {"import torch"}
        self.texts: dict[str, str] = {}
        self._names: dict[str, str] = {}  # in this file, by a definition's text before it was given that name

    def add(self, launch: Launch) -> str:
        """The name to launch its kernel by."""
        kernel = launch.kernel
        if kernel.language == "triton":
            return self._add_module(kernel.source)[kernel.name]
        self.imports.add("import burnish")
        writes = f", writes={len(launch.writes)}" * (kernel.language == "cpp")  # its signature does not tell
        made = f"burnish.{kernel.language}_kernel({quoted(kernel.source)}, {kernel.name!r}{writes})"
        name = self._name(made, kernel.name)
        self.texts[name] = f"{name} = {made}"
        return name

    def _add_module(self, source: str) -> dict[str, str]:
        lines, names = source.splitlines(), dict[str, str]()
        if "make_tensor_descriptor" in source:
            self.texts["allocator"] = _ALLOCATOR
        for statement in ast.parse(source).body:
            first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
            text = "\n".join(lines[first - 1 : statement.end_lineno])
            if isinstance(statement, ast.FunctionDef):
                name = names[statement.name] = self._name(_renamed(text, names), statement.name)
                self.texts[name] = _renamed(text, names)
            else:
                self.imports.add(text)
        return names

    def _name(self, text: str, wanted: str) -> str:
        if text not in self._names:
            self._names[text] = _unused(wanted, self.texts)
        return self._names[text]


def _unused(name: str, taken: Collection[str]) -> str:
    return next(each for n in count(1) if (each := f"{name}_{n}" if n > 1 else name) not in taken)


def _renamed(text: str, names: Mapping[str, str]) -> str:
    return re.sub(r"(?<![\w.])\w+", lambda word: names.get(word[0], word[0]), text)


def quoted(source: str) -> str:
    """A string literal, with its lines as lines where that is possible."""
    return f"r'''{source}'''" if source.endswith("\n") and not re.search(r"'''|\r|\0", source) else repr(source)
