from fastdw.backends.cuda.depthwise import Depthwise
from fastdw.backends.cuda.separable import Separable

__all__ = ["Depthwise", "Separable"]
