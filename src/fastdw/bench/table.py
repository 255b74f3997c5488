"""The results as text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, product
from statistics import geometric_mean

from rich.table import Table
from rich.text import Text

from fastdw.bench import blocks
from fastdw.bench.contenders import BESIDE, COMPILED, CUDNN, ONNX_RUNTIME, OURS, PLAIN, TORCH
from fastdw.bench.results import Results, Row, mean, select
from fastdw.bench.samples import DTYPES, LAYOUTS
from fastdw.bench.suite import PASSES

SHORT_LAYOUTS = dict(zip(LAYOUTS, ("NCHW", "NHWC"), strict=True))
# The groups' tables line up.
WIDTHS = {**dict.fromkeys((OURS, TORCH, CUDNN, ONNX_RUNTIME, BESIDE), 7), "ratio": 6, "GB/s": 5}


def report(results: Results) -> Iterator[Table | Text]:
    on_gpu = results.settings["device"] == "cuda"
    groups = results.by_group()
    yield Text(results.title, "bold")
    yield Text(
        "Times are microseconds. ratio: the baseline's time over ours. "
        "floor: the least possible time over ours."
    )
    if on_gpu:
        yield Text(
            "The baseline is the faster of torch and cudnn. eager: the ratio with host time."
        )
    if beside := results.settings.get("beside"):
        yield Text(f"{BESIDE}: fastdw on the {beside} backend. In the summary, its train ratio.")
    if ONNX_RUNTIME in _others([*results.rows.values()]):
        yield Text(f"{ONNX_RUNTIME}: ONNX Runtime, which is no part of the baseline.")
    if any(group in blocks.KINDS for group, _ in groups):
        yield Text(
            f"A block's baseline is eager torch. {COMPILED}, {PLAIN}: the same ratio for "
            "torch.compile, and for our layer without DO-Conv."
        )
        yield Text("saved: the MB that fastdw and torch keep for the backward pass.")
    for (group, dtype), rows in groups.items():
        yield Text()
        yield (_blocks if group in blocks.KINDS else _layers)(f"{group}, {dtype}", rows, on_gpu)
    yield Text()
    yield _summary(groups, on_gpu)
    notes = Counter(row.note for row in results.rows.values() if row.note)
    for note, rows_noted in notes.items():
        yield Text(f"\n* In {rows_noted} of {len(results.rows)} rows, {note}", "yellow")


def _others(rows: Sequence[Row]) -> list[str]:
    return [name for name in (ONNX_RUNTIME, BESIDE) if any(name in row.timings for row in rows)]


def _layers(title: str, rows: Sequence[Row], on_gpu: bool) -> Table:
    names = [OURS, TORCH, CUDNN] if on_gpu else [OURS, TORCH]
    names += _others(rows)
    figures = [*names, "ratio", *["eager"] * on_gpu, "GB/s", "floor"]
    table = _table([title, "layout", "pass"], figures)
    table.add_column("plan", overflow="fold")
    for labels, row in _labelled(table, rows):
        table.add_row(
            *labels,
            *(_microseconds(row, name) for name in names),
            _ratio(row.speedup),
            *[_ratio(row.eager_speedup)] * on_gpu,
            _figure(row.bytes_per_second / 1e9),
            f"{row.floor_share:.0%}",
            row.plan + ("*" if row.note else ""),
        )
    return table


def _blocks(title: str, rows: Sequence[Row], on_gpu: bool) -> Table:
    others = [name for name in (COMPILED, PLAIN) if any(name in row.timings for row in rows)]
    figures = [OURS, TORCH, "ratio", *["eager"] * on_gpu, *others, "saved"]
    table = _table([title, "layout", "pass"], figures)
    for labels, row in _labelled(table, rows):
        saved = [_figure(row.timings[name].saved_bytes / 1e6) for name in (OURS, TORCH)]
        table.add_row(
            *labels,
            *(_microseconds(row, name) for name in (OURS, TORCH)),
            _ratio(row.speedup) + ("*" if row.note else ""),
            *[_ratio(row.eager_speedup)] * on_gpu,
            *(_mean_over([row], name) for name in others),
            " / ".join(saved) if row.case.mode == "train" else "-",
        )
    for layout, mode in product(LAYOUTS, PASSES):
        if len(some := select(rows, layout, mode)) > 1:
            table.add_row(
                *("geometric mean", SHORT_LAYOUTS[layout], mode, "", ""),
                _ratio(mean(some, "speedup")),
                *[_ratio(mean(some, "eager_speedup"))] * on_gpu,
                *(_mean_over(some, name) for name in others),
                style="bold",
            )
    return table


def _labelled(table: Table, rows: Sequence[Row]) -> Iterator[tuple[tuple[str, str, str], Row]]:
    """Each row with its first three cells. It adds a line to the table before each model."""
    for model, of_model in groupby(rows, lambda row: row.case.layer.model):
        table.add_row(Text(model, "italic"))
        for label, of_layer in groupby(of_model, lambda row: row.case.layer.label):
            for index, row in enumerate(of_layer):
                case = row.case
                yield ("" if index else f" {label}", SHORT_LAYOUTS[case.layout], case.mode), row


def _microseconds(row: Row, name: str) -> str:
    return _figure(row.timings[name].seconds * 1e6) if name in row.timings else "-"


def _mean_over(rows: Sequence[Row], name: str) -> Text | str:
    ratios = [row.speedup_over(name) for row in rows if name in row.timings]
    return _ratio(geometric_mean(ratios)) if ratios else "-"


def _summary(groups: dict[tuple[str, str], list[Row]], on_gpu: bool) -> Table:
    figures = ["worst", "lost", *["eager"] * on_gpu, "floor"]
    others = _others([row for rows in groups.values() for row in rows])
    columns = [name for mode in PASSES for name in (mode, *figures)]
    table = _table(
        ["geometric means", "layout"],
        [*columns, *(name if name == BESIDE else f"over {name}" for name in others)],
    )
    totals = {}
    for dtype in DTYPES:
        if len(parts := [rows for key, rows in groups.items() if key[1] == dtype]) > 1:
            totals["all", dtype] = [row for rows in parts for row in rows]
    for ((group, dtype), rows), layout in product({**groups, **totals}.items(), LAYOUTS):
        by_pass = [select(rows, layout, mode) for mode in PASSES]
        if any(by_pass):
            cells: list[Text | str] = []
            for some in by_pass:
                cells += _overview(some, on_gpu) if some else ["-"] * (1 + len(figures))
            if ONNX_RUNTIME in others:
                cells.append(_mean_over(select(rows, layout, "forward"), ONNX_RUNTIME))
            if BESIDE in others:
                trained = [row for row in select(rows, layout, "train") if BESIDE in row.timings]
                ratios = [row.speedup / row.speedup_over(BESIDE) for row in trained]
                cells.append(_ratio(geometric_mean(ratios)) if ratios else "-")
            table.add_row(f"{group}, {dtype}", SHORT_LAYOUTS[layout], *cells)
    return table


def _overview(rows: Sequence[Row], on_gpu: bool) -> list[Text | str]:
    return [
        _ratio(mean(rows, "speedup"), "bold"),
        _ratio(min(row.speedup for row in rows)),
        f"{sum(row.speedup < 1 for row in rows)}/{len(rows)}",
        *[_ratio(mean(rows, "eager_speedup"))] * on_gpu,
        f"{mean(rows, 'floor_share'):.0%}",
    ]


def _table(labels: Sequence[str], figures: Sequence[str]) -> Table:
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="bold underline")
    table.add_column(labels[0], min_width=25, overflow="fold")
    for label in labels[1:]:
        table.add_column(label, no_wrap=True)
    for figure in figures:
        table.add_column(figure, justify="right", no_wrap=True, min_width=WIDTHS.get(figure))
    return table


def _ratio(value: float, style: str = "") -> Text:
    return Text(f"{value:.{2 if value < 100 else 0}f}x", f"{style} red" if value < 1 else style)


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 2}f}"
