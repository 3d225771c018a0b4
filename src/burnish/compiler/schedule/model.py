"""What the models of both kinds of device share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from burnish.compiler.axes import normalized, step
from burnish.compiler.ir.index import Division
from burnish.compiler.ir.nest import Matmul, Nest, volume
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import Load, Value
from burnish.compiler.online import divisible
from burnish.compiler.schedule.tiling import Bands, Schedule, Tilings, elements, programs, tilings_of
from burnish.core.device import Device

SMALL_KERNEL = 1 << 15  # elements; starting such a kernel costs more than running it
HOPELESSLY_UNCACHED = 8  # times the cache; a second pass over rows so long finds nothing of the first
WIDEST_ROW = 256  # that an epilogue reduces and then uses again, all in one tile
WIDEST_SUMMED = 8192  # of the rows that a program holds while it also adds them up
LONGEST_SHARE = 4096  # the results of a matmul that one program may have to compute in turn
MOST_REPEATED_LINES = 256  # a prologue is done again for each tile of the other side, so that side must be narrow
SHORTEST_SKIPPED = 384  # terms of a chain; fewer are too few tiles for many to be hidden
MASK_USES = 4  # of each element of a mask, by heads or in a batch, from which one more pass over it is little


@dataclass(frozen=True)
class Model:
    """Knows a good first schedule for a nest, and which others are worth measuring."""

    device: Device
    terms_for_a_store: ClassVar[int] = 0  # the multiply-adds that take as long as to store a float and load it again

    def default(self, nest: Nest) -> Schedule:
        if nest.prologue:
            return self._for_chain(nest)
        return self._for_matmul(nest) if nest.matmuls else self._for_loops(nest)

    def neighbours(self, nest: Nest, schedule: Schedule) -> list[Schedule]:
        """The most promising first, and none that comes to the same kernel."""
        seen = {self._effect(nest, schedule): schedule}
        for other in self._moves(nest, schedule):
            if min(other.rows, other.columns, other.depth, other.warps, other.stages) > 0 and self.fits(nest, other):
                seen.setdefault(self._effect(nest, other), other)
        return list(seen.values())[1:]

    def arranged(self, nest: Nest) -> Nest:
        return normalized(nest)

    def pays(self, producer: Nest, kernels: Sequence[Nest], below: Nest | None) -> bool | None:
        """Whether to fuse a producer into these kernels. None if they would not fit the device."""
        if not all(self._has_room_for_epilogue(each) if each.matmuls else self._can_hold(each) for each in kernels):
            return None
        if links := [kernel for kernel in kernels if kernel.is_link]:
            if below or producer.matmuls:  # it lies on the way from one matmul to the other
                return True
            if producer.reduces and any(_feeds(producer, link.matmuls[0]) for link in links):
                return None
        if below and producer.reduces and self._is_costly_to_store(below) and not all(map(_suits_a_tile, kernels)):
            # The statistics are left to the matmul's kernel, unless they come free with a pass that is made anyway.
            return all(map(reads_rows_once, kernels)) and not self.repeats(below, 2)
        return all(self._pays(producer, kernel) for kernel in kernels)

    def repeats(self, producer: Nest, readers: int) -> bool:
        terms = volume(producer.matmuls[0].reduce.axes).typical
        return self._is_costly_to_store(producer) and terms * (readers - 1) <= self.terms_for_a_store

    def has_room(self, kernel: Nest) -> bool:
        return volume(kernel.held).high <= WIDEST_SUMMED and volume(kernel.axes).typical > SMALL_KERNEL

    def skips(self, hidden: Value, chain: Nest) -> bool:
        outer = chain.matmuls[0]
        points = volume(outer.reduce.free - outer.columns | outer.reduce.axes).typical
        is_cheap = not find([hidden], Load) or MASK_USES * volume(hidden.free).typical <= points
        return is_cheap and outer.depth.extent.typical >= SHORTEST_SKIPPED

    def spares_mask(self, chain: Nest) -> bool | None:
        return None

    def has_meeting(self, nest: Nest, schedule: Schedule) -> bool:
        """Whether programs share its rows, and wait for each other's partial states."""
        return False

    def fits(self, nest: Nest, schedule: Schedule) -> bool:
        raise NotImplementedError

    def unrolled(self, nest: Nest, schedule: Schedule) -> Nest:
        """The nest that the schedule cuts into tiles."""
        return nest

    def tilings(self, nest: Nest, schedule: Schedule) -> Tilings:
        return tilings_of(nest, schedule, self.device)

    def _for_matmul(self, nest: Nest) -> Schedule:
        raise NotImplementedError

    def _for_chain(self, nest: Nest) -> Schedule:
        raise NotImplementedError

    def _for_loops(self, nest: Nest) -> Schedule:
        raise NotImplementedError

    def _moves(self, nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
        raise NotImplementedError

    def _matmul_options(self, nest: Nest) -> Iterator[Schedule]:
        raise NotImplementedError

    def _has_room_for_epilogue(self, nest: Nest) -> bool:
        bands = Bands.of(nest)
        in_tile = nest.shared <= {*bands.rows, *bands.columns}
        if nest.prologue:
            return in_tile and self.fits(nest, self._for_chain(nest))
        return in_tile and any(self.fits(nest, option) for option in self._matmul_options(nest))

    def _can_hold(self, kernel: Nest) -> bool:
        """What one tile must cover. Rows that are also summed across may be far wider than an epilogue's."""
        return volume(kernel.held).high <= WIDEST_ROW or (reads_rows_once(kernel) and self.has_room(kernel))

    def _is_costly_to_store(self, product: Nest) -> bool:
        """Whether a matmul's result outgrows the cache, and takes a fair share of its time to write and read."""
        reduce = product.matmuls[0].reduce
        is_large = 8 * volume(reduce.free).typical > self.device.cache_bytes
        return is_large and volume(reduce.axes).typical <= 16 * self.terms_for_a_store

    def _pays(self, producer: Nest, kernel: Nest) -> bool:
        if kernel.matmuls:
            repeating = (_is_cheap_to_repeat(producer, kernel, each) for each in kernel.inner or kernel.matmuls[:1])
            return bool(producer.reduces) or all(repeating)
        if not producer.reduces or volume(kernel.axes).typical <= SMALL_KERNEL:
            return True
        rows_in_flight = 4 * volume(kernel.shared).typical * self.device.cores
        if kernel.shared and (_transposes(kernel) or rows_in_flight > HOPELESSLY_UNCACHED * self.device.cache_bytes):
            return False
        alone = volume(producer.parallel).typical if producer.scanned else math.inf  # a scan has no second stage
        return volume(kernel.parallel | kernel.splittable).typical >= min(0.75 * self.device.cores, alone)

    def _best_matmul(self, nest: Nest, overhead: int) -> Schedule:
        options = list(self._matmul_options(nest))
        fitting = [option for option in options if self.fits(nest, option)]
        return min(fitting or options, key=lambda option: self._matmul_cost(nest, option, overhead))

    def _matmul_cost(self, nest: Nest, schedule: Schedule, overhead: int) -> float:
        """Of one term, to the busiest core, if a tile costs its area and `overhead` for each line that it loads."""
        tilings, bands = self.tilings(nest, schedule), Bands.of(nest)
        rows, columns = elements(tilings, bands.rows), elements(tilings, bands.columns)
        tiles = math.prod(tilings[axis].tiles.typical for axis in nest.matmuls[0].reduce.free)
        at_once = min(programs(tilings), self.device.cores)
        return math.ceil(tiles / at_once) * (rows * columns + overhead * (rows + columns))

    def _split_to_fill(self, nest: Nest, schedule: Schedule, wanted: int) -> Schedule:
        """Splits the reduction so that there are about `wanted` programs, if there would be far fewer."""
        tilings = self.tilings(nest, replace(schedule, split=0))
        tiles = math.prod(tilings[axis].tiles.typical for axis in divisible(nest))
        shares = min(tiles, math.ceil(wanted / programs(tilings)))
        return replace(schedule, split=math.ceil(tiles / shares)) if shares > 1 else schedule

    def _effect(self, nest: Nest, schedule: Schedule) -> object:
        tilings = self.tilings(nest, schedule)
        looped = any(tiling.is_looped for tiling in tilings.values())
        rest = replace(schedule, rows=1, columns=1, depth=1, split=0, lanewise=schedule.lanewise and looped)
        return tuple(tilings.values()), rest


def scaled(schedule: Schedule, **factors: float) -> Schedule:
    return replace(schedule, **{knob: int(getattr(schedule, knob) * by) for knob, by in factors.items()})  # type: ignore[arg-type]


def _suits_a_tile(kernel: Nest) -> bool:
    """Whether it would do as a matmul's epilogue, which many programs must share in small tiles."""
    alone = frozenset(kernel.axes) - kernel.parallel - kernel.splittable
    return volume(kernel.shared).typical <= WIDEST_ROW and volume(alone).typical <= LONGEST_SHARE


def reads_rows_once(kernel: Nest) -> bool:
    """Whether it uses short rows twice, each of which is a run of memory. It may also sum across them."""
    last = kernel.axes[-1]
    is_by_rows = kernel.shared == kernel.reduced - kernel.splittable == {last}
    is_in_runs = all(step(access.offset, last) <= 1 for access in kernel.accesses)
    return is_by_rows and is_in_runs and last.extent.typical <= LONGEST_SHARE


def _feeds(producer: Nest, matmul: Matmul) -> bool:
    """Whether it has become part of an operand."""
    return any(load.buffer in producer.reads for load in find([matmul.reduce], Load))


def _is_cheap_to_repeat(producer: Nest, kernel: Nest, matmul: Matmul) -> bool:
    if not _feeds(producer, matmul):
        return True
    computed = (operand for pair in matmul.products for operand in pair if not isinstance(operand, Load))
    if kernel.inner and all(kernel.matmuls[0].depth not in operand.free for operand in computed):
        return True  # the operand that a chain's rows own is made ready once
    products = volume(matmul.reduce.free | matmul.reduce.axes).typical
    widens = kernel.is_link and any(buffer.dtype == torch.uint8 for buffer in producer.reads)  # as a coded cache
    is_simple = widens or not find([producer], Division)
    return products // volume(producer.free).typical <= MOST_REPEATED_LINES and is_simple


def _transposes(nest: Nest) -> bool:
    """Whether its largest accesses are contiguous along different axes, which a tile of whole rows serves badly."""
    largest = [access.offset for access in nest.accesses if access.offset.free == nest.accesses[0].offset.free]
    return any(step(offset, nest.axes[-1]) > step(largest[0], nest.axes[-1]) for offset in largest)
