"""What one thread of the stencil kernel computes in a step, and which such patch is cheapest."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from fastdw.backends.triton import tiles
from fastdw.backends.triton.tiles import ceil_div
from fastdw.problem import Axis, Problem


class Pass(NamedTuple):
    backward: bool = False
    writes: bool = True  # The output, or backward the input's gradient.
    sums: bool = False  # The filter's gradient.
    sums_bias: bool = False
    keeps: bool = False  # Whether `kept` is written, or backward read.


class Walk(NamedTuple):
    """One axis of a patch. Its positions are `pitch` elements apart."""

    targets: int
    advance: int  # Sources from one patch to the next.
    sources: int
    first: int  # The first source, in elements from the patch's origin.
    pitch: int
    links: tuple[tuple[int, ...], ...]  # The source of each target and tap, or -1.
    owned: int  # The first of the `advance` sources that this patch adds to the bias's gradient.
    patches: int  # Along the axis, in each of the `pitch` phases.

    @property
    def products(self) -> int:
        return sum(source >= 0 for target in self.links for source in target)


def walk(axis: Axis, outputs: int, backward: bool) -> Walk:
    """For a patch that moves by `outputs` outputs."""
    pitch, gap = (axis.dilation, 1) if axis.stride == 1 else (1, axis.dilation)
    inputs, taps = outputs * axis.stride, range(axis.taps)
    if not backward:
        links = tuple(tuple(i * axis.stride + k * gap for k in taps) for i in range(outputs))
        sources, count = max(links[-1][-1] + 1, inputs), ceil_div(axis.out, outputs * pitch)
        return Walk(outputs, inputs, sources, -axis.padding, pitch, links, 0, count)
    first = min(ceil_div(axis.padding - axis.span + 1, axis.stride), 0)
    reached = [[i * pitch + axis.padding - k * axis.dilation for k in taps] for i in range(inputs)]
    links = tuple(
        tuple(-1 if at % axis.stride else (at // axis.stride - first) // pitch for at in target)
        for target in reached
    )
    owned = -first // pitch
    sources = max(max(map(max, links)) + 1, owned + outputs)
    count = max(
        ceil_div(axis.size, inputs * pitch),
        ceil_div(axis.out - first - owned * pitch, outputs * pitch),
    )
    return Walk(inputs, outputs, sources, first, pitch, links, owned, count)


def pieces(first: int, count: int, pitch: int, vector: int) -> list[tuple[int, int]]:
    """The starts and lengths of the fewest aligned accesses that cover `count` columns."""
    if vector == 1:
        return [(first + i * pitch, 1) for i in range(count)]
    found = []
    for block in range(first // vector * vector, first + count, vector):
        start, last = max(block, first), min(block + vector, first + count) - 1
        length = 1 << (start ^ last).bit_length()
        found.append((start // length * length, length))
    return found


class Patch(NamedTuple):
    problem: Problem
    work: Pass
    rows: Walk
    columns: Walk
    depth: int  # Filters of a thread in channels_last, and strips in NCHW.

    @property
    def reads_input(self) -> bool:
        work = self.work
        return work.sums or (work.backward and self.problem.options.input_activation is not None)

    @property
    def vectors(self) -> tuple[int, int]:
        """The columns in one access to the source, and to the target."""
        problem, columns = self.problem, self.columns
        if problem.channels_last or columns.pitch > 1:
            return 1, 1
        widths = (problem.width.size, problem.width.out)
        source, target = widths[::-1] if self.work.backward else widths
        return (
            tiles.vector(problem, source, columns.advance),
            tiles.vector(problem, target, columns.targets),
        )

    @property
    def source_pieces(self) -> list[tuple[int, int]]:
        columns = self.columns
        return pieces(columns.first, columns.sources, columns.pitch, self.vectors[0])

    @property
    def target_pieces(self) -> list[tuple[int, int]]:
        return pieces(0, self.columns.targets, self.columns.pitch, self.vectors[1])

    @property
    def products(self) -> int:
        return self.rows.products * self.columns.products * (self.work.writes + self.work.sums)

    @property
    def accesses(self) -> tuple[int, int]:
        """The loads and the stores of a step."""
        targets = self.rows.targets * len(self.target_pieces)
        sources = self.rows.advance * len(self.source_pieces)
        return sources + targets * self.reads_input, targets * self.work.writes

    @property
    def registers(self) -> int:
        """An estimate: filters and their sums, the window, loads in flight, and addresses."""
        problem, work, rows, columns = self.problem, self.work, self.rows, self.columns
        taps = problem.taps * (work.writes + work.sums)
        window = (rows.sources - rows.advance + 1) * columns.sources + columns.targets
        loaded = rows.advance * columns.sources * (1 + (work.backward and work.keeps))
        loaded += rows.targets * columns.targets * self.reads_input
        packed = (self.depth if problem.channels_last else self.vectors[0]) > 1
        loaded //= 2 if packed and problem.dtype.itemsize == 2 else 1
        return (taps + window + loaded + 8) * self.depth + 16 + 8 * work.backward

    @property
    def cycles(self) -> float:
        """Of a processor, for each element: the busier of issue and L1, plus unhidden latency."""
        problem, rows, columns = self.problem, self.rows, self.columns
        loads, stores = self.accesses
        targets, size = rows.targets * columns.targets, problem.dtype.itemsize
        if problem.channels_last:
            lines = max(self.depth * size / 4, 1)
            traffic = (loads + 2 * stores) * lines
        else:  # A store that fills only part of each sector still pays for all of them.
            images = 32 / columns.patches if problem.dims == 2 else 0
            lines, sectors = columns.advance * size / 4, columns.targets * size
            traffic = (loads * (lines + images + 0.5) + stores * (sectors + images)) * self.depth
            loads, stores = loads * self.depth, stores * self.depth
        moves = rows.sources * columns.sources + targets * (1 + self.reads_input)
        issue = ((self.products + moves) * self.depth + 4 * (loads + stores) + 30) / 4
        busy = max(issue, traffic) + tiles.LATENCY / tiles.resident_warps(self.registers)
        patches = rows.patches * columns.patches if problem.dims == 2 else 1 / columns.targets
        return busy * patches / self.depth


def takes(problem: Problem) -> bool:
    """Whether the smallest patch of each pass fits in registers."""
    if problem.taps > tiles.STENCIL_TAPS or problem.multiplier not in (1, 2, 4, 8):
        return False
    if any(axis.padding >= axis.span or axis.stride > 4 for axis in problem.axes):
        return False
    heaviest = Pass(), Pass(True, True, True, True, problem.options.activation is not None)
    return all(_fits(next(_patches(problem, work))) for work in heaviest)


def cheapest(problem: Problem, work: Pass) -> Patch:
    fitting = list(filter(_fits, _patches(problem, work)))
    most = max(tiles.ACCESSES, 3 * sum(fitting[0].accesses) // 2)
    return min((p for p in fitting if sum(p.accesses) <= most), key=lambda patch: patch.cycles)


def _fits(patch: Patch) -> bool:
    return patch.registers <= tiles.REGISTERS and patch.products <= tiles.PRODUCTS


def _patches(problem: Problem, work: Pass) -> Iterator[Patch]:
    heights = (1, 2, 3, 4, 5, 7) if problem.dims == 2 else (1,)
    rows = [walk(problem.height, height, work.backward) for height in heights]
    columns = [walk(problem.width, width, work.backward) for width in (1, 2, 4, 8)]
    if problem.channels_last:
        most = tiles.vector(problem, problem.depthwise_channels)
        most = most if problem.multiplier == 1 else 1
    else:  # With one row, only more strips put more loads in flight.
        most = 4 if problem.dims == 1 else 1
    depths = [depth for depth in (1, 2, 4, 8) if depth <= most]
    return (Patch(problem, work, *choice) for choice in product(rows, columns, depths))
