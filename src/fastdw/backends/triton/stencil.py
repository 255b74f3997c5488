"""The launch of the stencil kernel: a patch, spread over programs."""

import torch

from fastdw.backends.integers import ceil_div
from fastdw.backends.triton import tiles
from fastdw.backends.triton.launch import Constants, Gpu, Launch, window
from fastdw.backends.triton.patches import Patch, Walk, axes
from fastdw.problem import Axis


def launch(patch: Patch, gpu: Gpu, registers: int = 0) -> Launch:
    """Its last size is the number of parts. `registers` replaces the patch's estimate."""
    problem, work, rows, columns = patch
    constants, filters = _constants(patch, gpu), problem.depthwise_channels
    blocks = ceil_div(filters, constants.block)
    strips = columns.patches * columns.pitch
    walks = problem.batch * strips

    warps = tiles.resident_warps(registers or patch.registers)
    resident = gpu.processors * max(warps * 32 // gpu.threads, 1)
    slots = max(resident * (tiles.SUM_WAVES if work.sums else tiles.WAVES) // blocks, 1)
    steps = _chunk_steps(rows, walks * rows.pitch, constants.tile, slots)
    lanes = walks * rows.pitch * ceil_div(rows.patches, steps)
    items = ceil_div(lanes, constants.tile)
    parts = ceil_div(items, ceil_div(items, slots))

    down, across = axes(problem)
    sides = [(down.size, across.size), (down.out, across.out)]
    source, target = sides[::-1] if work.backward else sides
    sizes = (
        *(source[0], source[1] // patch.vectors[0], target[0], target[1] // patch.vectors[1]),
        *(problem.channels // constants.channel_vector, strips, walks, lanes, steps, parts),
    )
    return Launch(
        "stencil.stencil",
        parts * blocks,
        (problem.dtype, *[problem.dtype_of("D")] * 2, *[problem.dtype] * 4, torch.float32),
        sizes,
        constants,
        max(
            tiles.reach(problem),
            2 * lanes,
            max(parts, constants.depth) * filters * (problem.taps + 1),
        ),
        warps=max(gpu.threads // gpu.warp, 1),
    )


def _chunk_steps(rows: Walk, walks: int, tile: int, slots: int) -> int:
    """Cuts the walks until the GPU is full, but not so short that the shared rows dominate."""
    shortest = min(ceil_div(3 * (rows.sources - rows.advance) + 1, rows.advance), rows.patches)

    def duration(steps: int) -> int:
        return ceil_div(walks * ceil_div(rows.patches, steps), tile * slots) * (steps + 1)

    counts = [*range(1, 65), max(tile * slots // walks, 1)]
    lengths = {max(ceil_div(rows.patches, count), shortest) for count in counts}
    return min(sorted(lengths), key=duration)


def _constants(patch: Patch, gpu: Gpu) -> Constants:
    problem, work, rows, columns = patch
    filters, block, staged = problem.depthwise_channels, problem.multiplier, problem.channels_last
    if staged:
        least = max(16, tiles.vector(problem, problem.channels) * problem.multiplier)
        block = tiles.channel_block(filters, tiles.CHANNEL_BLOCK, least)
    elif problem.dims == 2:  # Where rows are short, a program takes the next planes too.
        planes = max(gpu.warp // tiles.power_of_two(columns.patches * columns.pitch), 1)
        block = max(tiles.channel_block(filters, planes, 1), block)
    source, target = (
        Constants(
            staged=staged,
            copies=copies,
            vector=vector,
            stored=patch.stored,
            starts=tuple(start for start, _ in pieces),
            lengths=tuple(length for _, length in pieces),
            columns=sum(length for _, length in pieces),
            row_pitch=rows.pitch,
            column_pitch=columns.pitch,
        )
        for copies, vector, pieces in zip(
            patch.copies, patch.vectors, (patch.source_pieces, patch.target_pieces), strict=True
        )
    )

    def together(count: int, side: Constants) -> Constants:
        """Rows that are moved by one call."""
        return Constants(count=count, slots=patch.slots(count * side.columns, side.copies))

    down, across = axes(problem)
    return Constants(
        **work._asdict(),
        reads_input=patch.reads_input,
        input_activation=problem.options.input_activation or "",
        activation=problem.options.activation or "",
        channel_vector=tiles.vector(problem, problem.channels) if staged else 1,
        multiplier=problem.multiplier,
        taps=problem.taps,
        span=tiles.power_of_two(max(problem.taps, 2)),
        depth=problem.options.D.depth if problem.options.D else 0,
        block=block,
        tile=gpu.threads // block,
        group=min(16, tiles.power_of_two(problem.taps + 1)),
        walks=problem.dims == 2 or staged,
        stages=gpu.stages if staged and patch.staged <= tiles.STAGED else 1,
        rows=_axis(down, rows, 0),
        columns=_axis(across, columns, columns.first - source.starts[0]),
        source=source,
        target=target,
        preloaded=together(rows.sources - rows.advance if staged else 1, source),
        loaded=together(rows.advance, source),
        inputs=together(rows.targets, target),
        stored=together(rows.targets if staged else 1, target),
    )


def _axis(axis: Axis, walk: Walk, extra: int) -> Constants:
    """`extra` sources are loaded before the first that is needed."""
    return Constants(
        **vars(window(axis)),
        targets=walk.targets,
        advance=walk.advance,
        shared=walk.sources - walk.advance,
        first=walk.first,
        pitch=walk.pitch,
        links=tuple(tuple(j + extra * (j >= 0) for j in target) for target in walk.links),
        owned=walk.owned + extra,
    )
