"""Builds the binaries that a bundle carries, and takes them up in place of a compiler."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from burnish.core.device import Device
from burnish.core.errors import BuildError, BurnishError
from burnish.core.plan import Kernel, digest
from burnish.runtime import cache, cpp, gpu, kernels, processor
from burnish.runtime.bundle import Binaries, Entry
from burnish.runtime.recipe import Recipe

_GROUP = "__grp__"  # starts the name of the file in which Triton lists a kernel's others, by their full paths
_NEEDED = (".json", ".cubin", ".hsaco", ".amdgcn", ".so")  # the rest of Triton's cache is intermediate code


def with_binaries(entry: Entry, scratch: Path) -> Entry:
    """Built for this machine, beside those that it has for others. `scratch` must last until it has been written."""
    recipe = entry.recipe
    if recipe.baseline and recipe.baseline.mode != "eager":
        raise BurnishError(
            f"{recipe.baseline.name} won the race, and a bundle cannot carry what Inductor builds. "
            "Save it without binaries, or optimise with `force`."
        )
    if not recipe.kernels:
        return entry
    device = Device.of(str(recipe.device))
    built = list(_for_processors(recipe) if device.kind == "cpu" else _for_card(recipe, device, scratch))
    fresh = {(each.target, each.needs) for each in built}
    kept = [each for each in entry.binaries if (each.target, each.needs) not in fresh]
    return replace(entry, binaries=tuple(sorted([*built, *kept], key=lambda each: -len(each.needs))))


def with_remaining_binaries(entry: Entry) -> Entry:
    """They are read from the bundle that it came from, which may have gone since."""
    kept = tuple(built for built in entry.binaries if all(file.is_file() for file in built.files.values()))
    if lost := [built.target for built in entry.binaries if built not in kept]:
        message = f"The binaries for {', '.join(lost)} are no longer where they were loaded from, and are not saved."
        warnings.warn(f"{message} `burnish bundle build` makes them again.", stacklevel=3)
    return replace(entry, binaries=kept)


def make_ready(entry: Entry, device: Device) -> str:
    """Loads or builds all its kernels. Returns the target of their machine code, unless that is just this device."""
    recipe, obstacles = entry.recipe, []
    for built in entry.binaries:
        try:
            _take_up(built, recipe, device)
        except BuildError as obstacle:
            obstacles.append(f"Its binaries for {built.target} {obstacle}.")
            continue
        if device.kind == "cpu":
            return built.target * (built.target != processor.NATIVE)
    try:
        if recipe.kernels:
            cache.stand_in_if_unwritable()
        for graph in recipe.graphs.values():
            kernels.build(graph.plan, device)
    except BuildError as error:
        if device.kind == "cuda" or not kernels.missing_toolchain(device):
            raise
        advice = " ".join(obstacles) or "A bundle that is saved with binaries needs none."
        raise BuildError(f"The bundle for {entry.label} cannot be built. {error} {advice}") from None
    return ""


def put_aside(recipe: Recipe) -> None:
    """Binaries that have not passed their check must not serve a later plan that has the same kernels."""
    cpp.drop(recipe.kernels)


def _take_up(built: Binaries, recipe: Recipe, device: Device) -> None:
    if device.kind == "cuda":
        if built.target == device.arch:
            _fill_tritons_cache(built)
        return
    if lacking := sorted(set(built.needs) - processor.features()):  # before any loading, which runs a library's code
        raise BuildError(f"need a processor with {', '.join(lacking[:4])}{' and more' * (len(lacking) > 4)}")
    by_source = {name.partition("-")[0]: file for name, file in built.files.items()}
    libraries = {kernel: by_source.get(digest(kernel.source)) for kernel in _cpp_kernels(recipe)}
    if not all(libraries.values()):
        raise BuildError("are from another version of Burnish")
    try:
        cpp.carry({kernel: file for kernel, file in libraries.items() if file})
    except OSError as error:
        raise BuildError(f"did not load: {error}") from None


def _cpp_kernels(recipe: Recipe) -> list[Kernel]:
    return [*(kernel for kernel in recipe.kernels if kernel.language == "cpp"), cpp.driver()]


def _for_processors(recipe: Recipe) -> Iterator[Binaries]:
    """A file is named after its contents too: a process that has loaded a path will not read it again."""
    sources, targets, errors = _cpp_kernels(recipe), processor.targets(recipe.device.arch), []
    for target, needs in targets.items():
        try:
            files = kernels.side_by_side([partial(cpp.build, kernel, target) for kernel in sources])
        except BuildError as error:  # tiles that were cut for wider vectors than it has, say
            errors.append(error)
            continue
        checksums = (hashlib.sha256(file.read_bytes()).hexdigest()[:16] for file in files)
        names = (f"{digest(kernel.source)}-{checksum}.so" for kernel, checksum in zip(sources, checksums, strict=True))
        yield Binaries(target, needs, dict(zip(names, files, strict=True)))
    if len(errors) == len(targets):
        raise errors[0] if errors else BuildError("Burnish cannot tell which instructions this processor has.")


def _for_card(recipe: Recipe, device: Device, scratch: Path) -> Iterator[Binaries]:
    """A cache of Triton's with these kernels alone, and with the launchers for which it would need a C compiler.

    Its keys name all that a binary depends on, so another Triton or another Python passes over them.
    """
    found = (job for graph in recipe.graphs.values() for _, job in kernels.triton_jobs(graph.plan, device))
    jobs = dict.fromkeys(job._replace(cache=str(scratch)) for job in found)
    kernels.side_by_side([partial(gpu.build, job, device) for job in jobs])
    needed = (file for file in sorted(scratch.glob("*/*")) if file.suffix in _NEEDED)
    if files := {f"{file.parent.name}/{file.name}": file for file in needed if not file.name.startswith(_GROUP)}:
        yield Binaries(device.arch, (), files)


def _fill_tritons_cache(built: Binaries) -> None:
    cache.stand_in_if_unwritable()
    places = {cache.entry("triton") / name: file for name, file in built.files.items()}
    contents = {place: file.read_bytes() for place, file in places.items()}
    for record in (place for place in places if place.suffix == ".json"):
        group = {place.name: str(place) for place in places if place.parent == record.parent}
        contents[record.with_name(_GROUP + record.name)] = json.dumps({"child_paths": group}).encode()
    for place, data in contents.items():  # the lists come last, as they make a kernel count as built
        if not place.exists():
            with cache.replacing(place) as scratch:
                scratch.write_bytes(data)
