"""OCP's microscaling (MX) formats on PyTorch tensors, and the layouts in which matrix kernels read their scales."""

from deltawave.mx.quantized import Quantized, dequantize, quantize
from deltawave.mx.scale_cache import ScaleCache
from deltawave.mx.solutions import Solution, choose_layout
from deltawave.mx.swizzling import swizzle, unswizzle

__all__ = ["Quantized", "ScaleCache", "Solution", "choose_layout", "dequantize", "quantize", "swizzle", "unswizzle"]
