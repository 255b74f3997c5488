"""The result files. None that holds something else is replaced, and no earlier result is lost."""

import json
import math
import os
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from fastdw.bench.results import Results, Row, Timing
from fastdw.bench.suite import Case, Layer
from fastdw.errors import ArgumentError

FORMAT = "fastdw-bench/1"  # The JSON's `format`, and the PNG's `Software`.
DERIVED = ("seconds", "speedup", "eager_speedup", "bytes_per_second", "floor_share")


def chart_path(path: Path) -> Path:
    return path.with_suffix(".png")


def check_destination(path: Path) -> None:
    if path.suffix != ".json":
        raise ArgumentError(f"--output is {path}, but must end in .json")
    if not path.parent.is_dir():
        raise ArgumentError(f"--output is {path}, but there is no folder {path.parent}")
    chart = chart_path(path)
    if chart.exists() and f"Software\0{FORMAT}".encode() not in chart.read_bytes():
        raise ArgumentError(f"{chart} is no chart of fastdw bench; move it or change --output")


def set_aside(path: Path) -> Path | None:
    """Renames an earlier run's files to the first free `name.1.json`, `name.2.json`, ..."""
    if path.exists():
        load(path)
    earlier = [file for file in (path, chart_path(path)) if file.exists()]
    if not earlier:
        return None
    names = (path.with_suffix(f".{number}.json") for number in count(1))
    free = next(name for name in names if not (name.exists() or chart_path(name).exists()))
    for file in earlier:
        file.rename(free.with_suffix(file.suffix))
    return free.with_suffix(earlier[0].suffix)


def resume(path: Path, fresh: Results) -> Results:
    """The results in the file, provided that new rows would be comparable with them."""
    earlier = load(path)
    for part in ("machine", "versions", "settings"):
        for key, value in getattr(fresh, part).items():
            if (found := getattr(earlier, part).get(key)) != value:
                raise ArgumentError(
                    f"cannot resume {path}: its {part}.{key} is {found!r}, "
                    f"but this run's is {value!r}; leave out --resume to start afresh"
                )
    return earlier


def save(path: Path, results: Results) -> None:
    rows = [_dump_row(row) for row in results.rows.values()]
    write_atomically(path, json.dumps({"format": FORMAT, **vars(results), "rows": rows}).encode())


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path) -> Results:
    try:
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        results = Results(
            machine=dict(data["machine"]),
            versions=dict(data["versions"]),
            settings=dict(data["settings"]),
            runs=list(data["runs"]),
            rows={row.case.name: row for row in map(_load_row, data["rows"])},
            failures=dict(data["failures"]),
        )
        results.by_group()
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(
            f"{path} is broken, or no result of fastdw bench ({cause}); move it or change --output"
        ) from error
    return results


def _dump_row(row: Row) -> dict[str, Any]:
    derived = {name: getattr(row, name) for name in ("baseline", *DERIVED)}
    timings = {name: {"seconds": t.seconds, **vars(t)} for name, t in row.timings.items()}
    return {**vars(row), "case": asdict(row.case), **derived, "timings": timings}


def _load_row(data: dict[str, Any]) -> Row:
    row = Row(
        Case(**{**data["case"], "layer": Layer(**data["case"]["layer"])}),
        str(data["plan"]),
        data["bytes"],
        data["floor_seconds"],
        {
            name: Timing(
                timing["rounds"],
                timing["eager_seconds"],
                timing["kernels"],
                int(timing.get("saved_bytes", 0)),
            )
            for name, timing in data["timings"].items()
        },
        data["note"],
    )
    if not all(0 < getattr(row, name) < math.inf for name in DERIVED):
        raise ValueError(f"{row.case.name} has a figure that is not a positive number")
    return row
