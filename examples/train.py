"""Trains Xception or Network in Network on Fashion-MNIST: plain, with DO-Conv or with ACNet.

It then folds the network, and scores it on upright, flipped and rotated images. Under torchrun,
each process takes an equal share of every batch.
"""

import argparse
import gc
import io
import json
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fashion_mnist
import torch
import torch.distributed as distributed
from torch import Tensor, nn

import fastdw
from fastdw.bench.store import write_atomically

NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "xception": lambda: fastdw.models.xception(10, in_channels=1, small=True, dropout=0.1),
    "nin": lambda: fastdw.models.nin(in_channels=1),
    "nin-separable": lambda: fastdw.models.nin(in_channels=1, separable=True),
}
VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "upright": lambda images: images,
    "flipped left to right": lambda images: images.flip(2),
    "flipped upside down": lambda images: images.flip(1),
    "rotated 90": lambda images: images.rot90(1, (1, 2)),
    "rotated 180": lambda images: images.rot90(2, (1, 2)),
}
SETTINGS = ("network", "method", "epochs", "batch", "lr", "seed", "limit")
SHIFT = 2  # Training images move by up to this many pixels.
WARMUP = 0.15  # Of all steps.
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

Data = tuple[Tensor, Tensor]  # Images and labels, on the device.


class Refusal(Exception):
    """A reason not to start."""


def positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--network", choices=NETWORKS, default="xception")
    add("--method", choices=("plain", "do", "acb"), default="plain")
    add("--epochs", type=positive(int), default=10)
    add("--batch", type=positive(int), default=256, help="over all processes")
    add("--lr", type=positive(float), help="AdamW's peak (default: 0.005, or 0.001 for nin)")
    add("--seed", type=int, default=0)
    add("--limit", type=positive(int), metavar="N", help="uses only N images of each set")
    add("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER, metavar="FOLDER")
    add("--device", choices=("cpu", "cuda"), help="(default: the GPU if there is one)")
    add("--output", type=Path, metavar="FOLDER", help="(default: runs/NETWORK-METHOD-SEED)")
    add("--resume", action="store_true", help="goes on from the folder's checkpoint, if it has one")
    add("--time-limit", type=positive(float), metavar="S", help="starts no epoch after S seconds")
    options = parser.parse_args()
    options.lr = options.lr or (0.005 if options.network == "xception" else 0.001)
    options.output = options.output or Path(
        "runs", f"{options.network}-{options.method}-{options.seed}"
    )
    return options


def say(text: str, end: str = "\n") -> None:
    if RANK == 0:
        print(text, end=end, flush=True)


def start(name: str | None) -> torch.device:
    """Picks this process's device, and joins any others."""
    if name == "cuda" and not torch.cuda.is_available():
        raise Refusal("--device is cuda, but torch finds no GPU")
    device = torch.device("cpu")
    if name != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise Refusal(f"each process needs a GPU, and there are {torch.cuda.device_count()}")
        torch.cuda.set_device(device)
    if WORLD > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def prepared(images: Tensor) -> Tensor:
    """Normalised and channels_last."""
    values = (images.float() - fashion_mnist.MEAN) / fashion_mnist.DEVIATION
    return values.reshape(*images.shape, 1).permute(0, 3, 1, 2)


def shuffled_and_shifted(data: Data, generator: torch.Generator) -> Data:
    """A whole epoch at once, so that a step has only to take a slice."""
    images, labels = data
    (count, height, width), device = images.shape, images.device
    order = torch.randperm(count, generator=generator).to(device)
    down, across = torch.randint(2 * SHIFT + 1, (2, count, 1, 1), generator=generator).to(device)
    rows = down + torch.arange(height, device=device)[:, None]
    columns = across + torch.arange(width, device=device)
    padded = nn.functional.pad(images, [SHIFT] * 4)
    return padded[order[:, None, None], rows, columns], labels[order]


def train_epoch(
    model: nn.Module, optimizer: Any, data: Data, epoch: int, options: argparse.Namespace
) -> float:
    """Returns the mean loss. Its randomness depends only on the seed, the epoch and the rank."""
    seed = (options.seed * 2**20 + epoch) % 2**48
    images, labels = shuffled_and_shifted(data, torch.Generator().manual_seed(seed))
    images, device = prepared(images), images.device
    torch.manual_seed(seed * WORLD + RANK)
    steps, share = len(images) // options.batch, options.batch // WORLD  # No partial batch.
    in_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    total = torch.zeros((), device=device)
    model.train()
    for step in range(steps):
        done = (epoch * steps + step + 0.5) / (options.epochs * steps)
        for group in optimizer.param_groups:
            group["lr"] = options.lr * min(done / WARMUP, (1 - done) / (1 - WARMUP))
        batch = slice(first := step * options.batch + RANK * share, first + share)
        with torch.autocast(device.type, torch.bfloat16, in_bf16):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
        if sys.stdout.isatty():
            say(f"epoch {epoch + 1}/{options.epochs}: step {step + 1}/{steps}", end="\r")
    if WORLD > 1:
        distributed.all_reduce(total)
    return total.item() / (steps * WORLD)


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """In fp32. The last batch is filled up with repeats, so that it is no new shape."""
    batch = min(len(images), 1000)
    order = torch.arange(math.ceil(len(images) / batch) * batch, device=images.device) % len(images)
    model.eval()
    guesses = torch.cat([model(prepared(images[part])).argmax(1) for part in order.split(batch)])
    return (guesses[: len(labels)] == labels).sum().item() / len(labels)


def save(path: Path, value: object) -> None:
    torch.save(value, content := io.BytesIO())
    write_atomically(path, content.getvalue())


def restore(
    path: Path, model: nn.Module, optimizer: Any, settings: dict[str, Any]
) -> list[dict[str, float]]:
    """Returns the epochs so far."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        differing = [name for name in SETTINGS if saved["settings"][name] != settings[name]]
        if not differing:
            model.load_state_dict(saved["model"])
            groups = optimizer.state_dict()["param_groups"]  # They suit this device.
            optimizer.load_state_dict({"state": saved["optimizer"], "param_groups": groups})
            return saved["history"]
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise Refusal(f"{path} is damaged, or no checkpoint of this script ({cause})") from error
    name = differing[0]
    raise Refusal(f"{path} was made with --{name} {saved['settings'][name]}, not {settings[name]}")


def plot(history: list[dict[str, float]], title: str) -> bytes:
    from matplotlib.figure import Figure  # Slow to import.

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    figure.suptitle(title)
    curves = {"loss": "training loss", "accuracy": "test accuracy"}
    for axes, (key, label) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        axes.plot(range(1, len(history) + 1), [epoch[key] for epoch in history], marker=".")
        axes.set(xlabel="epoch", ylabel=label)
        axes.locator_params("x", integer=True)
    figure.savefig(content := io.BytesIO(), format="png")
    return content.getvalue()


def finish(model: nn.Module, test: Data, results: dict[str, Any], folder: Path) -> None:
    folded, (images, labels) = fastdw.fold(model), test
    scores = {name: accuracy(folded, view(images), labels) for name, view in VIEWS.items()}
    history = results["history"]
    results |= {
        "accuracy": history[-1]["accuracy"],
        "folded_accuracy": scores,
        "training_seconds": sum(epoch["seconds"] for epoch in history),
        "parameters": sum(each.numel() for each in model.parameters()),
        "folded_parameters": sum(each.numel() for each in folded.parameters()),
    }
    save(folder / "folded.pt", folded.state_dict())
    write_atomically(folder / "results.json", json.dumps(results, indent=1).encode())
    title = "{network}, {method}, seed {seed}".format(**results["settings"])
    write_atomically(folder / "curves.png", plot(history, title))
    say(f"{'before folding':<31}{results['accuracy']:.2%}")
    for name, score in scores.items():
        say(f"folded, {name:<23}{score:.2%}")
    say(f"The results, the curves and the folded weights are in {folder}")


def run(options: argparse.Namespace) -> None:
    deadline = time.monotonic() + (options.time_limit or math.inf)
    checkpoint = options.output / "checkpoint.pt"
    resumes = checkpoint.exists()
    if resumes and not options.resume:
        raise Refusal(f"{options.output} holds an earlier run; add --resume or change --output")
    if options.batch % WORLD or options.batch < 2 * WORLD:
        raise Refusal(
            f"--batch is {options.batch}, but {WORLD} process(es) need equal shares of 2+"
        )
    device = start(options.device)
    train, test = (
        (images[: options.limit].to(device), labels[: options.limit].to(device))
        for images, labels in (fashion_mnist.load(options.data, part) for part in ("train", "t10k"))
    )
    if len(train[0]) < options.batch:
        raise Refusal(f"--batch is {options.batch}, but there are only {len(train[0])} images")
    options.output.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(options.seed % 2**64)
    model = NETWORKS[options.network]()
    if options.method != "plain":
        fastdw.overparameterize(model, options.method)
    model.to(device, memory_format=torch.channels_last)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.05},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, options.lr, fused=device.type == "cuda")
    settings = {name: getattr(options, name) for name in SETTINGS}
    history = restore(checkpoint, model, optimizer, settings) if resumes else []
    trained = nn.parallel.DistributedDataParallel(model) if WORLD > 1 else model

    for epoch in range(len(history), options.epochs):
        began = time.monotonic()
        loss = train_epoch(trained, optimizer, train, epoch, options)
        seconds = time.monotonic() - began
        if not math.isfinite(loss):
            raise Refusal(f"the loss is {loss} in epoch {epoch + 1}; try a lower --lr")
        if RANK == 0:
            history.append({"loss": loss, "accuracy": accuracy(model, *test), "seconds": seconds})
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
            save(checkpoint, state | {"settings": settings, "history": history})
            figures = "loss {loss:.4f}, test accuracy {accuracy:.2%}, {seconds:.1f} s"
            say(f"epoch {epoch + 1}/{options.epochs}: {figures.format(**history[-1])}")
        late = torch.tensor(float(time.monotonic() > deadline), device=device)
        if WORLD > 1:
            distributed.all_reduce(late)
        if late and epoch + 1 < options.epochs:
            say("Out of time; run again with --resume to go on")
            return
    if RANK == 0:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        where = {"device": name, "processes": WORLD, "torch": str(torch.__version__)}
        finish(model, test, {"settings": settings, **where, "history": history}, options.output)


def main() -> None:
    options = parse()
    try:
        run(options)
        if WORLD > 1:
            # Gloo's thread frees the last collective's tensor, and aborts if Python is exiting.
            distributed.barrier()
    except (Refusal, fashion_mnist.DataError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted; --resume goes on from the last finished epoch")
    finally:
        if distributed.is_initialized():
            gc.collect()  # The wrapped model would keep the group's threads alive.
            distributed.destroy_process_group()


if __name__ == "__main__":
    main()
