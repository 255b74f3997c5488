"""What one thread of the stencil kernel computes in a step, and which such patch is cheapest."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from fastdw.backends.integers import ceil_div
from fastdw.backends.triton import tiles
from fastdw.problem import Axis, Problem

# By dimensions and channels_last: the heights and widths of a patch.
_CHOICES = {
    (1, False): ((1,), (1, 2, 4, 8)),
    (1, True): ((1, 2, 4, 8, 16, 32), (1,)),
    (2, False): ((1, 2, 3, 4, 5, 7), (1, 2, 4, 8)),
    (2, True): ((1, 2, 3, 4, 7), (1, 2, 4, 5, 7)),
}


class Pass(NamedTuple):
    backward: bool = False
    writes: bool = True  # The output, or backward the input's gradient.
    sums: bool = False  # The gradients of the filter and the bias.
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


def axes(problem: Problem) -> tuple[Axis, Axis]:
    """The axis that strips walk down, and the one that they lie across."""
    if problem.dims == 1 and problem.channels_last:
        return problem.width, problem.height
    return problem.height, problem.width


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
    def is_narrow(self) -> bool:
        """Whether it moves NCHW rows of the input, or of its gradient, in less than 16 bytes."""
        return self.vectors[self.work.backward] < tiles.vector(self.problem)

    @property
    def stored(self) -> int:
        """The NCHW columns in one store. Unaligned 1-D rows change threads to be coalesced."""
        columns, vector = self.columns, self.vectors[1]
        is_long = self.problem.dims == 1 and columns.pitch == 1 and columns.targets > 2
        return columns.targets & -columns.targets if is_long and vector == 1 else vector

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
    def copies(self) -> tuple[int, int]:
        """The filters for each channel of the source, and of the target."""
        return (1, self.problem.multiplier) if self.work.backward else (self.problem.multiplier, 1)

    def slots(self, pixels: int, copies: int) -> int:
        """Of a channels_last tile that holds these pixels, and a whole access for each thread."""
        return max(tiles.power_of_two(pixels), tiles.vector(self.problem) * copies)

    @property
    def staged(self) -> int:
        """The elements that a channels_last step copies to shared memory, for each thread."""
        rows, columns, (source, target) = self.rows, self.columns, self.copies
        sources = self.slots(rows.advance * columns.sources, source) // source
        inputs = self.slots(rows.targets * columns.targets, target) // target
        return sources * self._source_tensors + inputs * self.reads_input

    @property
    def accesses(self) -> tuple[int, int]:
        """The loads and the stores of a step. In channels_last they are to shared memory."""
        targets = self.rows.targets * len(self.target_pieces)
        sources = self.rows.advance * len(self.source_pieces)
        return sources + targets * self.reads_input, targets * self.work.writes

    @property
    def registers(self) -> int:
        """An estimate: filters and their sums, the window, loads in flight, and addresses."""
        problem, work, rows, columns = self.problem, self.work, self.rows, self.columns
        taps = problem.taps * (work.writes + work.sums)
        window = (rows.sources - rows.advance + 1) * columns.sources + columns.targets
        loaded = rows.advance * columns.sources * self._source_tensors
        loaded += rows.targets * columns.targets * self.reads_input
        loaded //= 2 if self.vectors[0] > 1 and problem.dtype.itemsize == 2 else 1
        return taps + window + loaded + 24 + 8 * (work.backward + problem.channels_last)

    @property
    def cycles(self) -> float:
        """Of a processor, for each element: the busier of issue and cache, plus open latency."""
        problem, rows, columns = self.problem, self.rows, self.columns
        loads, stores = self.accesses
        targets, size = rows.targets * columns.targets, problem.dtype.itemsize
        if problem.channels_last:
            traffic = (loads + stores) * 32 * size / tiles.L2_BYTES
            addressing = loads + stores + 12 * self.staged / tiles.vector(problem)
            latency = tiles.STAGED_LATENCY
        else:  # A store that fills only part of each sector still pays for all of them.
            images = 32 / columns.patches if problem.dims == 2 else 0
            lines = columns.advance * size / 4
            sectors = columns.targets * size * self.vectors[1] / self.stored
            traffic = loads * (lines + images + 0.5) + stores * (sectors + images)
            addressing, latency = 4 * (loads + stores), tiles.LATENCY
        moves = rows.sources * columns.sources + targets * (1 + self.reads_input)
        issue = (self.products + moves + addressing + 30) / 4
        busy = max(issue, traffic) + latency / tiles.resident_warps(self.registers)
        patches = rows.patches * columns.patches if problem.dims == 2 else 1 / targets
        return busy * patches

    @property
    def _source_tensors(self) -> int:
        return 1 + (self.work.backward and self.work.keeps)


def takes(problem: Problem) -> bool:
    """Whether the smallest patch of each pass fits in registers."""
    if problem.taps > tiles.STENCIL_TAPS or problem.multiplier not in (1, 2, 4, 8):
        return False
    if any(axis.padding >= axis.span or axis.stride > 4 for axis in problem.axes):
        return False
    heaviest = Pass(), Pass(True, True, True, problem.options.activation is not None)
    return all(_fits(next(_patches(problem, work))) for work in heaviest)


def divided(problem: Problem, work: Pass) -> list[Pass]:
    """A backward pass, or one for each gradient where only those have room for whole vectors."""
    if work.writes and work.sums and next(ranked(problem, work)).is_narrow:
        halves = [work._replace(sums=False), work._replace(writes=False)]
        if not any(next(ranked(problem, half)).is_narrow for half in halves):
            return halves
    return [work]


def ranked(problem: Problem, work: Pass) -> Iterator[Patch]:
    """The best patch, and then, for when it spills, the best of those that need fewer registers."""
    fitting = list(filter(_fits, _patches(problem, work)))
    while fitting:
        best = _best(fitting)
        yield best
        fitting = [p for p in fitting if p.registers <= best.registers - tiles.SPILL_STEP]


def _best(patches: list[Patch]) -> Patch:
    """The cheapest small one. In NCHW, one that moves the input in whole vectors comes first."""
    if patches[0].problem.channels_last:
        most = max(tiles.STAGED, patches[0].staged)
        small = [patch for patch in patches if patch.staged <= most]
    else:
        most = max(tiles.ACCESSES, 3 * sum(patches[0].accesses) // 2)
        small = [patch for patch in patches if sum(patch.accesses) <= most]
    return min(small, key=lambda p: (p.is_narrow, p.cycles))


def _fits(patch: Patch) -> bool:
    return patch.registers <= tiles.REGISTERS and patch.products <= tiles.PRODUCTS


def _patches(problem: Problem, work: Pass) -> Iterator[Patch]:
    down, across = axes(problem)
    heights, widths = _CHOICES[problem.dims, problem.channels_last]
    rows = [walk(down, height, work.backward) for height in heights]
    columns = [walk(across, width, work.backward) for width in widths]
    return (Patch(problem, work, *choice) for choice in product(rows, columns))
