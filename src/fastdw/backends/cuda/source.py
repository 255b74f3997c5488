"""A kernel specialisation, its launch, and the few lines of C++ that instantiate it."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import fastdw_csrc
import torch

from fastdw.backends.cuda.structs import layout_check

CSRC = Path(fastdw_csrc.__file__).parent
TYPE_NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

# The members of a kernel's `Config`: a string is a type, anything else a constant.
Config = dict[str, str | int]


class Kernel(NamedTuple):
    header: str
    function: str
    params: type
    tensors: int
    config: tuple[tuple[str, str | int], ...]
    registers: int = 128

    @property
    def symbol(self) -> str:
        return f"fastdw_{self.function}"

    def source(self) -> str:
        """One source for NVRTC and for the emulator, which differ in the entry point alone."""
        members = "\n".join(
            f"  using {name} = {value};"
            if isinstance(value, str)
            else f"  static constexpr int {name} = {value:d};"
            for name, value in self.config
        )
        params, tensors = self.params.__name__, range(self.tensors)
        declared = "".join(f", void* tensor{i}" for i in tensors)
        passed = "".join(f", Address{{tensor{i}}}" for i in tensors)
        unpacked = "".join(f", tensors[{i}]" for i in tensors)
        return f"""#include "{self.header}"
using namespace fastdw;
{layout_check(self.params)}
struct Config {{
{members}
}};
FASTDW_KERNEL({self.registers}) {self.symbol}(const {params} params{declared}) {{
  follow_previous_launch();
  {self.function}<Config>(params{passed});
}}
#ifndef __CUDACC__
extern "C" void fastdw_entry(const void* params, void* const* tensors) {{
  {self.symbol}(*static_cast<const {params}*>(params){unpacked});
}}
#endif
"""


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    params: Any  # One of structs.py.
    parts: int = 0  # How many partial sums of each weight's gradient it leaves.


@cache
def fingerprint(folder: str) -> str:
    """Changes whenever a source that is compiled at run time does."""
    files = sorted(path for path in (CSRC / folder).iterdir() if path.name != "launcher.cpp")
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
