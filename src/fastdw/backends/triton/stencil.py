"""The launch of the stencil kernel: a patch, spread over programs."""

import torch

from fastdw.backends.triton import tiles
from fastdw.backends.triton.launch import Constants, Gpu, Launch, window
from fastdw.backends.triton.patches import Patch, Walk
from fastdw.backends.triton.tiles import ceil_div
from fastdw.problem import Axis


def launch(patch: Patch, gpu: Gpu, registers: int = 0) -> Launch:
    """Its last size is the number of parts. `registers` replaces the patch's estimate."""
    problem, work, rows, columns, _ = patch
    constants = _constants(patch, gpu)
    strips = columns.patches * columns.pitch
    lanes = problem.batch * strips
    walks = ceil_div(lanes, constants.tile) * rows.pitch

    # Cut the walks until the GPU is full, but not so short that the shared rows dominate.
    warps = tiles.resident_warps(registers or patch.registers)
    resident = gpu.processors * max(warps * 32 // tiles.THREADS, 1)
    waves = tiles.SUM_WAVES if work.sums else tiles.WAVES
    slots = max(resident * waves // constants.blocks, 1)
    shortest = min(ceil_div(3 * (rows.sources - rows.advance) + 1, rows.advance), rows.patches)

    def duration(chunk_steps: int) -> float:
        rounds = ceil_div(walks * ceil_div(rows.patches, chunk_steps), slots)
        return rounds * (chunk_steps + 1)

    lengths = {max(ceil_div(rows.patches, chunks), shortest) for chunks in range(1, 65)}
    chunk_steps = min(sorted(lengths), key=duration)
    items = walks * ceil_div(rows.patches, chunk_steps)
    parts = ceil_div(items, ceil_div(items, slots))

    sides = [(problem.height.size, problem.width.size), (problem.height.out, problem.width.out)]
    source, target = sides[::-1] if work.backward else sides
    sizes = (
        *(source[0], source[1] // patch.vectors[0], target[0], target[1] // patch.vectors[1]),
        *(strips, lanes, rows.patches, chunk_steps, items, parts),
    )
    return Launch(
        "stencil.stencil",
        parts * constants.blocks,
        (problem.dtype, *[problem.dtype_of("D")] * 2, *[problem.dtype] * 4, torch.float32),
        sizes,
        constants,
        max(
            tiles.reach(problem),
            max(parts, constants.depth) * constants.filters * (problem.taps + 1),
        ),
        warps=max(tiles.THREADS // gpu.warp, 1),
    )


def _constants(patch: Patch, gpu: Gpu) -> Constants:
    problem, work, rows, columns, depth = patch
    filters, block = problem.depthwise_channels, problem.multiplier
    if problem.channels_last:
        block = tiles.channel_block(filters, tiles.CHANNEL_BLOCK)
    elif problem.dims == 2:  # Where rows are short, a program takes the next planes too.
        planes = max(gpu.warp // tiles.power_of_two(columns.patches * columns.pitch), 1)
        block = max(tiles.channel_block(filters, planes, 1), block)
    channels = (filters, problem.channels) if work.backward else (problem.channels, filters)
    source, target = (
        Constants(
            channels=count,
            pixel=count if problem.channels_last else 1,
            vector=vector,
            pieces=len(pieces),
            starts=tuple(start for start, _ in pieces),
            lengths=tuple(length for _, length in pieces),
            columns=sum(length for _, length in pieces),
        )
        for count, vector, pieces in zip(
            channels, patch.vectors, (patch.source_pieces, patch.target_pieces), strict=True
        )
    )
    return Constants(
        **work._asdict(),
        reads_input=patch.reads_input,
        channels_last=problem.channels_last,
        input_activation=problem.options.input_activation or "",
        activation=problem.options.activation or "",
        filters=filters,
        multiplier=problem.multiplier,
        taps=problem.taps,
        span=tiles.power_of_two(problem.taps),
        depth=problem.options.D.depth if problem.options.D else 0,
        block=block,
        blocks=ceil_div(filters, block),
        tile=tiles.THREADS * depth // block,
        group=min(16 // depth, tiles.power_of_two(problem.taps + 1)),
        rows=_axis(problem.height, rows, 0),
        columns=_axis(problem.width, columns, columns.first - source.starts[0]),
        source=source,
        target=target,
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
