from collections.abc import Sequence

from torch import Tensor

class CudaContext:
    def __init__(self, driver: str, ordinal: int, /) -> None: ...

class CudaFunction:
    def __init__(
        self, context: CudaContext, cubin: bytes, name: str, shared_limit: int, /
    ) -> None: ...

class CudaLaunch:
    def __init__(
        self,
        function: CudaFunction,
        blocks: int,
        threads: int,
        shared_bytes: int,
        params: bytes,
        starts_early: bool,
        /,
    ) -> None: ...
    def __call__(self, stream: int, /, *tensors: Tensor | None) -> None: ...

class Geometry:
    def __init__(
        self,
        dtype: int,
        channels_last: bool,
        batch: int,
        channels: int,
        multiplier: int,
        pointwise: int,
        height: Sequence[int],
        width: Sequence[int],
        /,
    ) -> None: ...

class CpuFusion:
    def __init__(
        self, input: int, middle: int, output: int, middle_bias: bool, residual: bool, bare: bool, /
    ) -> None: ...
    def in_series(self, normalises: bool, pulled: int, /) -> CpuFusion: ...

class CpuComposer:
    def __init__(
        self,
        instruction_set: str,
        dtype: int,
        parameter_dtype: int,
        channels_last: bool,
        groups: int,
        copies: int,
        channels: int,
        taps: int,
        depth: int,
        /,
    ) -> None: ...
    def forward(self, *tensors: Tensor | None) -> None: ...
    def backward(self, *tensors: Tensor | None) -> None: ...

class _CpuOperator:
    def __init__(
        self,
        instruction_set: str,
        geometry: Geometry,
        fusion: CpuFusion,
        composer: CpuComposer | None,
        /,
    ) -> None: ...
    def measures(self) -> bool: ...
    def forward(self, *tensors: Tensor | None) -> None: ...
    def backward(self, *tensors: Tensor | None) -> None: ...

class CpuDepthwise(_CpuOperator): ...
class CpuPlanar(_CpuOperator): ...
class CpuSeparable(_CpuOperator): ...

def cpu_planar_suits(instruction_set: str, geometry: Geometry, /) -> bool: ...
def cpu_dense_gradient(
    instruction_set: str, geometry: Geometry, weight_channels_last: bool, /, *tensors: Tensor
) -> None: ...
def cpu_winograd_forward(
    instruction_set: str, geometry: Geometry, weight_channels_last: bool, /, *tensors: Tensor | None
) -> None: ...
def cpu_winograd_input_gradient(
    instruction_set: str, geometry: Geometry, weight_channels_last: bool, /, *tensors: Tensor
) -> None: ...
def cpu_winograd_weight_gradient(
    instruction_set: str, geometry: Geometry, weight_channels_last: bool, /, *tensors: Tensor
) -> None: ...
def cpu_instruction_sets() -> list[str]: ...
def cpu_use_thread_pool(parallel_for: int, get_num_threads: int, /) -> None: ...
def cpu_multiply_add_peak(instruction_set: str, bf16: bool, /) -> float: ...
