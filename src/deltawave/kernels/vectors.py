"""How wide a kernel's vectors are."""

from __future__ import annotations

import math

from deltawave.compiler.ir import F32
from deltawave.compiler.trace import current


def vector_width(size: int, vectors: int = 1) -> int:
    """The most floats that divide `size`, and fit in so many of the target's vectors."""
    return math.gcd(size, vectors * current().target.vector_bytes // F32.size)
