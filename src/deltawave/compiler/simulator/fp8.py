"""The fp8 instructions, by looking numbers up among a format's own. They share no arithmetic with the kernels."""

from __future__ import annotations

import functools

import numpy as np

from deltawave.compiler.minifloat import Minifloat
from deltawave.compiler.simulator.memory import Array


def narrow(x: Array, form: Minifloat, *, saturates: bool) -> Array:
    """Words of four codes."""
    steps = _magnitudes(form)[: form.largest_code + (1 if saturates else 2)]
    ties = (steps[:-1] + steps[1:]) / 2
    down, up = (np.searchsorted(ties, abs(x), side) for side in ("left", "right"))
    codes = np.where(down % 2, up, down)
    is_negative = np.signbit(x) & ((codes > 0) | (form.specials != "fnuz"))
    codes = np.where(np.isnan(x), form.nan_code, codes | is_negative * form.sign_bit)
    return np.ascontiguousarray(codes, np.uint8).view(np.int32)


def widen(words: Array, form: Minifloat) -> Array:
    magnitudes = _magnitudes(form)[:-1].copy()
    magnitudes[form.largest_code + 1 :] = np.nan
    if form.specials == "ieee":
        magnitudes[form.largest_code + 1] = np.inf
    numbers = np.concatenate([magnitudes, -magnitudes])
    numbers[form.nan_code] = np.nan
    return numbers.take(np.ascontiguousarray(words).view(np.uint8))


def scaled(x: Array, scale: Array) -> Array:
    exponent = scale.view(np.int32) >> 23 & 0xFF
    return np.where(exponent == 0xFF, np.float32(np.nan), np.ldexp(x, exponent - 127))


@functools.cache
def _magnitudes(form: Minifloat) -> Array:
    return np.array([form.magnitude(code) for code in range(form.sign_bit + 1)], np.float32)
