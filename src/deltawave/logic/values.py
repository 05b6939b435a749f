"""The values in a logic file: how text becomes one, and when two are the same."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Hashable
from typing import Any, TypeAlias

Scalar: TypeAlias = bool | int | float | str | None
Value: TypeAlias = "Scalar | list[Value] | dict[Scalar, Value]"
Parameters: TypeAlias = dict[str, Value]

_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_NULLS = {"", "~", "null"}


class QuotedInt(int):
    """`'4'`. TensileLite reads the integer 4 and other YAML tools a string, so it is written with its quotes again."""

    __slots__ = ()


def typed(text: str, quoted: bool) -> Scalar:
    """A scalar as TensileLite's logic loader types it, which is neither YAML 1.1 nor 1.2. Quotes only keep a null out.

    Raises `ValueError` where that loader does, as for `--1`.
    """
    if text.lstrip("+-").isdigit():
        return QuotedInt(text) if quoted else int(text)
    if text.startswith(("+", "-")) or text[:1].isdigit():
        with contextlib.suppress(ValueError):
            return float(text)
    word = text.casefold()
    if word in _NULLS and not quoted:
        return None
    return _BOOLEANS.get(word, text)


def is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def fingerprint(value: Any) -> Hashable:
    """Equal only for values of one type: unlike `==`, it tells `0` from `false` and `0.0`, at any depth."""
    kind = type(value)
    if kind is list:
        return tuple(map(fingerprint, value))
    if kind is dict:
        return frozenset((fingerprint(key), fingerprint(item)) for key, item in value.items())
    if kind is bool or kind is float:
        return repr(value).encode()  # No value is bytes, and by its text a NaN is itself.
    return value  # type: ignore[no-any-return]


def same(a: object, b: object) -> bool:
    return a is b or fingerprint(a) == fingerprint(b)


def show(value: object) -> str:
    """On one line, with its type in sight."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(show, value))}]"
    if isinstance(value, dict):
        items = (f"{key if isinstance(key, str) else show(key)}: {show(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    return json.dumps(value, ensure_ascii=False)


def brief(value: object) -> str:
    """For an error message."""
    text = show(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
