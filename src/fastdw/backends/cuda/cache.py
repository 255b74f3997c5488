"""The disk cache of compiled kernels and of timed choices."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("FASTDW_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fastdw")


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from disk if it is there."""
    content = read(key)
    if content is None:
        write(key, content := build())
    return content


def read(key: str) -> bytes | None:
    """An entry ends with its own digest, so a damaged one counts as missing."""
    with suppress(OSError):
        entry = _path(key).read_bytes()
        content, digest = entry[:-_DIGEST_BYTES], entry[-_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:
            return content
    return None


def write(key: str, content: bytes) -> None:
    """By an atomic rename, so processes need no lock. A cache that refuses only costs time."""
    path = _path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(content + hashlib.sha256(content).digest())
            draft.replace(path)


def _path(key: str) -> Path:
    return directory() / hashlib.sha256(key.encode()).hexdigest()
