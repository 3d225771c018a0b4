"""A schedule, and what it means for each axis of a nest."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from burnish.compiler.axes import step
from burnish.compiler.ir.index import Axis, Coordinate, Index
from burnish.compiler.ir.nest import Nest, Spanned
from burnish.compiler.lower.matmul import panel_width
from burnish.compiler.online import divisible
from burnish.core.device import Device

LANES_IN_A_WARP = 32
SMALLEST_DOT = 16  # on each side of a GPU's matmul tile
FULL_WIDTH = 128  # and the side at which its matrix unit is kept busy
LONGEST_WINDOW = 9
WIDEST_LINK = 256  # of a chain: the inner matmul's depth and the outer one's columns, up to which one tile holds them
FEWEST_WINDOWS = 8  # along one side of a tile; with fewer, threads would have to trade the members of each


@dataclass(frozen=True)
class Schedule:
    """How one kernel is cut up. The first three are the elements of a tile in each of the `Bands`."""

    rows: int = 1
    columns: int = 1
    depth: int = 1
    split: int = 0  # the tiles of a reduction that one program takes before a second stage; 0 takes all
    group: int = 1  # the rows of tiles that run together, and so share their columns in the cache
    warps: int = 4
    stages: int = 1
    lanewise: bool = False  # a looped reduction keeps a state in every lane, and folds the tile only at the end
    swap: bool = False  # the matrix unit computes the transposed product, so that each thread holds a run of rows
    tma: bool = False  # the copy engine fetches those operands of a matmul that are plain boxes
    overlap: bool = False  # of several products, the small ones have sums of their own, and run while the last is added
    resident: int = 0  # the programs that are started, each to do the work of many in turn; 0 starts all
    unroll: int = 0  # the most taps of a window that are written out, for a patch of `rows` results in each lane
    meet: bool = False  # programs share a row that is used twice, and each holds its tile until all are reduced
    registers: int = 0  # the most for a thread, so that more programs fit a multiprocessor; 0 sets no limit

    @property
    def is_flattened(self) -> bool:
        """One loop over tiles and depth loads ahead during an epilogue, but Triton then lets no products overlap."""
        return bool(self.resident) and not self.overlap


@dataclass(frozen=True)
class Bands:
    """A nest's axes in three runs, outermost first. An axis in none of them is taken one point at a time.

    For a matmul the names say it all. Elsewhere `depth` is what is reduced and `columns` what is not, and `rows` is
    the axis along which a transposed operand is contiguous.
    """

    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    depth: tuple[Axis, ...]

    @staticmethod
    def of(nest: Nest) -> Bands:
        if nest.matmuls:
            matmul = nest.matmuls[0]
            return Bands(tuple(sorted(matmul.rows)), tuple(sorted(matmul.columns)), (matmul.depth,))
        parallel = sorted(nest.parallel)
        full = [access.offset for access in nest.accesses if access.offset.free >= nest.parallel]
        across = [axis for axis in parallel[:-1] if any(step(offset, axis) == 1 for offset in full)][-1:]
        if nest.reduces:
            across = []
        columns = tuple(axis for axis in parallel if axis not in across)
        return Bands(tuple(across), columns, tuple(axis for axis in nest.axes if axis not in nest.parallel))


@dataclass(frozen=True)
class Tiling:
    axis: Axis
    tile: int
    trips: int | None = None  # the tiles that one program takes, if programs divide the axis among them

    @property
    def is_whole(self) -> bool:
        return self.tile >= self.axis.extent.high

    @property
    def is_looped(self) -> bool:
        return not self.is_whole and self.trips != 1

    @property
    def is_ragged(self) -> bool:
        return self.axis.extent.exactly_over(self.tile) is None

    @cached_property
    def tiles(self) -> Index:
        return self.axis.extent.ceil_over(self.tile)

    @cached_property
    def block(self) -> Coordinate | None:
        """Which share of the axis a program has."""
        if self.trips is None or self.is_whole:
            return None
        return Coordinate(f"{self.axis}_block", self.tiles.ceil_over(self.trips))

    @cached_property
    def start(self) -> Index:
        return Index.of(0 if self.is_whole else Coordinate(f"{self.axis}_start", self.axis.extent))


Tilings = dict[Axis, Tiling]


def tilings_of(nest: Nest, schedule: Schedule, device: Device) -> Tilings:
    bands = Bands.of(nest)
    tiles = dict.fromkeys(nest.axes, 1)
    whole = nest.held
    for name in ("rows", "columns", "depth"):
        band, elements = getattr(bands, name), getattr(schedule, name)
        band = tuple(axis for axis in band if name != "rows" or _is_inner_side(nest, axis))
        if device.kind == "cuda" and nest.matmuls:
            tiles |= _side(nest, band, elements)
        elif device.kind == "cuda":
            tiles |= _in_powers_of_two(band, elements, whole)
        elif nest.matmuls:
            has_panels = name == "columns" or any(set(band) & inner.columns for inner in nest.inner)
            tiles |= evenly(band, elements, whole, panel_width(device) if has_panels else 1)
        else:
            tiles |= _in_vectors(band, elements, whole, device.lanes if nest.axes[-1:] == list(band[-1:]) else 1)
    tiles |= {exact.depth: SMALLEST_DOT for exact in nest.matmuls[1:]}
    for inner in nest.inner:  # whole, so that the operand which the rows own is read once
        length = inner.depth.extent.high
        tile = max(SMALLEST_DOT, power_of_two_above(length)) if device.kind == "cuda" else length
        tiles[inner.depth] = tile if length <= WIDEST_LINK else WIDEST_LINK // 4
    return divided(nest, tiles, schedule.split)


def _is_inner_side(nest: Nest, axis: Axis) -> bool:
    """Whether a chain's tile may be wide along one of its rows' axes: it must be on the side opposite the depth."""
    depth = nest.matmuls[0].depth if nest.inner else None
    sides = ((inner.rows if depth in inner.columns else inner.columns) for inner in nest.inner)
    return all(axis in side for side in sides)


def divided(nest: Nest, tiles: dict[Axis, int], trips: int) -> Tilings:
    """Programs take one tile of each parallel axis, and `trips` tiles of a reduction unless that is 0."""
    result = {axis: Tiling(axis, tile, 1 if axis in nest.parallel else None) for axis, tile in tiles.items()}
    if trips and isinstance(nest, Spanned) and nest.matmuls[0].depth in divisible(nest):
        trips = max(trips, 2)  # only a loop can leave a tile out
    for axis in sorted(divisible(nest), reverse=True) if trips else ():
        needed = result[axis].tiles.typical
        if trips < needed:
            result[axis] = Tiling(axis, tiles[axis], trips)
        trips = max(1, trips // needed)
    return result


def programs(tilings: Tilings) -> int:
    return math.prod(tiling.block.extent.typical for tiling in tilings.values() if tiling.block)


def elements(tilings: Tilings, axes: Collection[Axis]) -> int:
    return math.prod(tilings[axis].tile for axis in axes)


def power_of_two_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


def windows(nest: Nest, side: Collection[Axis]) -> list[Axis]:
    """The short axes of a matmul's side that the epilogue reduces, as a pool does, unless the side has no others."""
    short = [axis for axis in side if axis in nest.reduced - nest.held and axis.extent.high <= LONGEST_WINDOW]
    return sorted(short) if len(short) < len(side) else []


def _side(nest: Nest, band: Sequence[Axis], elements: int) -> dict[Axis, int]:
    """A window lies in the tile if it fills a power of two and leaves room. Otherwise a loop walks it."""
    covering = {axis: power_of_two_above(axis.extent.high) for axis in band}
    short = windows(nest, band) if math.prod(covering.values()) > elements else []
    tiles = {axis: covering[axis] for axis in band if axis in nest.held}
    elements //= math.prod(tiles.values())
    for axis in reversed(short):
        extent = axis.extent.high
        tiles[axis] = extent if extent.bit_count() == 1 and extent * FEWEST_WINDOWS <= elements else 1
        elements //= tiles[axis]
    rest = [axis for axis in band if axis not in tiles]
    tiles |= _in_powers_of_two(rest, elements, ())
    for axis in (rest or band)[:1]:
        tiles[axis] *= max(1, SMALLEST_DOT // math.prod(tiles.values()))
    return tiles


def _in_powers_of_two(band: Sequence[Axis], elements: int, whole: Collection[Axis]) -> dict[Axis, int]:
    tiles = {axis: power_of_two_above(axis.extent.high) for axis in band if axis in whole}
    for axis in reversed(band):
        room = max(1, elements // math.prod(tiles.values()))
        tiles.setdefault(axis, min(power_of_two_above(axis.extent.high), room))
    return tiles


def _in_vectors(band: Sequence[Axis], elements: int, whole: Collection[Axis], lanes: int) -> dict[Axis, int]:
    """Only the last axis runs in vectors, so only its tile is rounded up to them."""
    tiles = {axis: axis.extent.high for axis in band if axis in whole}
    for axes, multiple in ((band[-1:], lanes), (band[:-1], 1)):
        rest = [axis for axis in axes if axis not in whole]
        tiles |= evenly(rest, elements // math.prod(tiles.values()), (), multiple)
    return tiles


def evenly(band: Sequence[Axis], elements: int, whole: Collection[Axis], multiple: int) -> dict[Axis, int]:
    """Tiles of nearly equal size. The band's elements in one are a multiple of `multiple`, unless it is all of them."""
    tiles = {}
    for number, axis in reversed(list(enumerate(band))):
        extent = axis.extent.high
        if set(band[: number + 1]) & set(whole) or extent <= elements:
            tiles[axis] = extent
        else:
            even = (
                math.ceil(extent / math.ceil(extent / max(1, elements))) if axis.extent.constant else max(1, elements)
            )
            tiles[axis] = min(extent, math.ceil(even / multiple) * multiple)
        elements //= tiles[axis]
        multiple //= math.gcd(multiple, tiles[axis])
    return tiles
