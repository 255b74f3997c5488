"""The networks of two papers, on fastdw's kernels."""

from fastdw.models.nin import NetworkInNetwork, nin
from fastdw.models.xception import Xception, xception

__all__ = ["NetworkInNetwork", "Xception", "nin", "xception"]
