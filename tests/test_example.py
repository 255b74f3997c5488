"""The training example, on a few made-up images."""

import gzip
import importlib
import json
import struct
import sys

import pytest
import torch
from support import TESTS, run_python

EXAMPLES = TESTS.parent / "examples"


def idx(values):
    header = bytes([0, 0, 8, values.dim()]) + struct.pack(f">{values.dim()}I", *values.shape)
    return header + bytes(values.flatten().tolist())


@pytest.fixture
def folder(tmp_path):
    """Dark images of class 0 and bright ones of class 1."""
    for part, count in (("train", 52), ("t10k", 10)):
        labels = torch.arange(count) % 2
        images = torch.randint(50, (count, 12, 12)) + 200 * labels[:, None, None]
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (tmp_path / f"{part}-labels.idx1-ubyte").write_bytes(idx(labels))
    return tmp_path


@pytest.fixture
def train(folder, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(output, *arguments):
        fixed = ["--data", folder, "--output", folder / output, "--batch", 16, "--device", "cpu"]
        monkeypatch.setattr(sys, "argv", ["train.py", *map(str, [*fixed, *arguments])])
        importlib.import_module("train").main()
        results = folder / output / "results.json"
        return json.loads(results.read_text()) if results.exists() else None

    return run


@pytest.mark.parametrize("method", ["plain", "do", "acb"])
def test_it_learns_and_resumes_exactly(train, folder, method):
    options = ("--method", method, "--epochs", 3)
    whole = train("whole", *options)
    assert whole["history"][-1]["loss"] < whole["history"][0]["loss"] / 2
    assert whole["folded_accuracy"]["upright"] == whole["accuracy"]
    assert (folder / "whole" / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert train("parts", *options, "--time-limit", 1e-9) is None
    resumed = train("parts", *options, "--resume")
    assert [e["loss"] for e in resumed["history"]] == [e["loss"] for e in whole["history"]]


def test_an_earlier_run_is_never_overwritten(train, folder):
    train("run", "--time-limit", 1e-9)
    checkpoint = folder / "run" / "checkpoint.pt"
    content = checkpoint.read_bytes()
    with pytest.raises(SystemExit, match="holds an earlier run"):
        train("run")
    with pytest.raises(SystemExit, match="made with --method plain, not do"):
        train("run", "--resume", "--method", "do")
    assert checkpoint.read_bytes() == content
    checkpoint.write_bytes(content[:1000])
    with pytest.raises(SystemExit, match=r"checkpoint\.pt is damaged"):
        train("run", "--resume")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "there is no train-images"),
        (lambda content: content[:-20], "cut short"),
        (lambda content: b"<html>Not found</html>", "no 3-D IDX file"),
        (lambda content: gzip.decompress(content)[:-1], "its header gives the shape"),
        (lambda content: idx(torch.zeros(3, 12, 12, dtype=int)), "52 labels, but there are 3"),
        (lambda content: idx(torch.zeros(52, 3, 12, dtype=int)), "a side of 3"),
    ],
)
def test_bad_data(train, folder, damage, message):
    path = folder / "train-images-idx3-ubyte.gz"
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(SystemExit, match=message):
        train("run")


def test_stray_files_the_smallest_images_and_a_long_seed(train, folder):
    images = gzip.compress(idx(torch.zeros(52, 4, 4, dtype=int)))
    (folder / "train-images-idx3-ubyte.gz").write_bytes(images)
    for ending in ("", ".aria2", ".gz.part"):
        (folder / f"train-images-idx3-ubyte{ending}").touch()
    train("run", "--network", "nin-separable", "--seed", 2**70, "--time-limit", 1e-9)
    assert (folder / "run" / "checkpoint.pt").exists()


def test_under_torchrun(folder):
    run_python(
        *("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"),
        *("--nproc-per-node", 2, EXAMPLES / "train.py", "--network", "nin-separable"),
        *("--method", "do", "--epochs", 2, "--batch", 16, "--device", "cpu"),
        *("--data", folder, "--output", folder / "run"),
    )
    results = json.loads((folder / "run" / "results.json").read_text())
    assert results["processes"] == 2
    assert results["history"][1]["loss"] < results["history"][0]["loss"]
