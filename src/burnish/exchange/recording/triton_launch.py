"""Records `kernel[grid](...)` in place of running it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from burnish.core.device import Device
from burnish.core.plan import Kernel
from burnish.exchange.recording.launches import Launches
from burnish.exchange.recording.refusal import Unrecordable
from burnish.exchange.recording.triton_module import Module
from burnish.exchange.recording.triton_writes import written
from burnish.native.arguments import Given, Pointer, dimensions, map_leaves, plain
from burnish.native.entries import Operand

_WARPS, _STAGES = 4, 3  # Triton's defaults on NVIDIA's cards
_IDLE_OPTIONS = (("num_ctas", 1),)  # which every `triton.Config` gives
_RENAMED_TYPES = {torch.bool: "int1", torch.float8_e4m3fn: "float8e4nv", torch.float8_e5m2: "float8e5"}


def intercept(launches: Launches, device: Device, takes_first_config: bool) -> None:
    """For the rest of this process."""

    def run(function: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if not warmup:
            _note(launches, function, grid, args, kwargs)

    def tune(tuner: Autotuner, *args: Any, **kwargs: Any) -> None:
        if len(tuner.configs) > 1 and not takes_first_config:
            raise Unrecordable(
                "triton.autotune cannot be recorded. Make the settings constants at the top of the file, and list "
                'their choices there, as in TUNABLE = {"BLOCK": [128, 256], "WARPS": [4, 8]}: Burnish searches those.'
            )
        config, settings = tuner.configs[0], tuner.configs[0].all_kwargs()
        if config.pre_hook:
            config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | settings)
        tuner.fn.run(*args, **kwargs, **settings)

    JITFunction.run, Autotuner.run = run, tune
    if device.kind == "cuda":
        driver.set_active(_driver(device))


def _driver(device: Device) -> SimpleNamespace:
    """Answers what host code asks of Triton's own."""
    properties = {"multiprocessor_count": device.cores, "max_shared_mem": device.local_bytes, "warpSize": 32}
    return SimpleNamespace(
        get_active_torch_device=lambda: torch.device(str(device)),
        get_current_device=lambda: device.index,
        get_current_target=lambda: GPUTarget("cuda", int(device.arch.removeprefix("sm_")), 32),
        utils=SimpleNamespace(get_device_properties=lambda index: properties),
    )


def _note(launches: Launches, function: JITFunction, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    name = function.__name__
    options = {key: kwargs.pop(key) for key in list(kwargs) if key not in function.arg_names}
    warps, stages = int(options.pop("num_warps", _WARPS)), int(options.pop("num_stages", _STAGES))
    registers = int(options.pop("maxnreg", None) or 0)
    if others := [option[0] for option in options.items() if option not in _IDLE_OPTIONS]:
        known = "num_warps, num_stages and maxnreg"
        raise Unrecordable(f"{name} has no parameter {others[0]}. A launch's options are {known}.")
    bound = function.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    given = {key: plain(value) for key, value in bound.arguments.items()}
    fixed = {each.name for each in function.params if each.is_constexpr or _is_constant(given[each.name])}
    constants = {key: value for key, value in given.items() if key in fixed}
    passed = {key: value for key, value in given.items() if key not in fixed}
    for key, value in passed.items():
        if type(value).__name__ == "TensorDescriptor":
            raise Unrecordable(f"{key} of {name} is made on the host. Use tl.make_tensor_descriptor in the kernel.")
        if not isinstance(value, Tensor | int | float | tuple):
            raise Unrecordable(f"{key} of {name} is a {type(value).__name__}. Pass a tensor, a number or a tuple.")
    changed = written(function, constants)
    launches.note(
        _Specialised(function, constants, warps, stages, registers),
        dimensions(grid(given) if callable(grid) else grid, "grid"),
        tuple(passed.values()),
        {at: f"Store to a new tensor in the place of {key}." for at, key in enumerate(passed) if key in changed},
    )


def _is_constant(value: Any) -> bool:
    return value is None or isinstance(value, str | tl.constexpr | tl.dtype | JITFunction)


@dataclass(frozen=True, eq=False)
class _Specialised:
    function: JITFunction
    constants: dict[str, Any]
    warps: int
    stages: int
    registers: int

    def __hash__(self) -> int:
        return id(self.function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Specialised) and self._identity == other._identity

    @property
    def _identity(self) -> tuple[int, str, int, int, int]:
        constants = map_leaves(tuple(self.constants.items()), JITFunction, id)
        return id(self.function), repr(constants), self.warps, self.stages, self.registers

    @property
    def name(self) -> str:
        return self.function.__name__

    def kernel(self, entry: str, tensors: Sequence[Operand], sizes: int, arguments: Sequence[Any]) -> Kernel:
        parameters = [*(f"t{at}" for at in range(len(tensors))), *(f"s{at}" for at in range(sizes))]
        module, rest = Module(reserved={entry, *parameters}), iter(arguments)
        lines = ["@triton.jit", f"def {entry}({', '.join(parameters)}):", f"    {module.expression(self.function)}("]
        for parameter in self.function.params:
            if parameter.name in self.constants:
                text = module.expression(self.constants[parameter.name])
            else:
                declared = parameter.annotation_type and tl.str_to_ty(parameter.annotation_type, None).codegen_name()
                text = _argument(next(rest), tensors, module, declared)
            lines.append(f"        {parameter.name}={text},")
        source = module.text("\n".join([*lines, "    )"]))
        return Kernel(entry, "triton", source, self.warps, self.stages, registers=self.registers)


def _argument(value: Any, tensors: Sequence[Operand], module: Module, declared: str = "") -> str:
    """A number has the type that Triton gives it at a launch, and is no constexpr, yet the compiler knows its value."""
    match value:
        case Pointer(position, offset, dtype):
            element = _RENAMED_TYPES.get(dtype, str(dtype).removeprefix("torch."))
            cast = f".to(tl.pointer_type(tl.{element}))" * (dtype != tensors[position].dtype)
            return f"t{position}{cast}" + (f" + {_argument(offset, tensors, module, 'int64')}" if offset else "")
        case Given(position, _, is_wide):
            return value.times(f"s{position}.to(tl.{declared or ('int64' if is_wide else 'int32')})")
        case bool() | float() | int():
            usual = {bool: "int1", float: "float32"}.get(type(value)) or (
                "int32" if -(2**31) <= value < 2**31 else "int64"
            )
            return f"tl.full((), {module.expression(value)}, tl.{declared or usual})"
        case tuple():
            return f"({''.join(f'{_argument(item, tensors, module)}, ' for item in value).rstrip()})"
    return module.expression(value)
