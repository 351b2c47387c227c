"""The model as strict JSON, and back. Decoding checks types, and never runs code."""

import dataclasses
import math
import sys
import types
import typing
from functools import cache
from typing import Any, Literal, TypeVar

from jaxscope.model.findings import Span

T = TypeVar("T")


class DecodeError(ValueError):
    """The data does not have the shape of the model."""


def encode(item: Any) -> Any:
    """Spell a model object as JSON data. A `span` is spread into the object that has it."""
    if isinstance(item, float):
        return item if math.isfinite(item) else None
    if item is None or isinstance(item, int | str):
        return item
    if dataclasses.is_dataclass(item):
        data: dict[str, Any] = {}
        for name, key in _keys(type(item)):
            if name == "span":
                data.update(encode(getattr(item, name)))
            else:
                data[key] = encode(getattr(item, name))
        return data
    if isinstance(item, dict):
        return {key: encode(value) for key, value in item.items()}
    if isinstance(item, tuple | list):
        return [encode(element) for element in item]
    return item


def decode(kind: type[T], data: Any) -> T:
    """Undo `encode`. Unknown fields are passed over, and missing ones take their defaults."""
    return _decode(kind, data)


def _decode(kind: Any, data: Any) -> Any:
    origin, arguments = _parts(kind)
    if kind is Any:
        return data
    if origin in (typing.Union, types.UnionType):
        return None if data is None else _decode(arguments[0], data)
    if origin is Literal and data in arguments:
        return data
    if origin is tuple and isinstance(data, list):
        return tuple(_decode(arguments[0], element) for element in data)
    if origin is dict and isinstance(data, dict):
        return {key: _decode(arguments[1], value) for key, value in data.items()}
    if dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _decode_object(kind, data)
    if type(data) in (int, float) and not abs(data) <= sys.float_info.max:
        raise DecodeError("a number is not finite")
    if type(data) is kind or (kind is float and type(data) is int):
        return data
    raise DecodeError(f"expected {getattr(kind, '__name__', kind)}, found {data!r:.40}")


def _decode_object(kind: Any, data: dict[str, Any]) -> Any:
    fields = {}
    for name, field_kind in _field_types(kind).items():
        if name == "span":
            fields[name] = _decode(Span, data)
        elif name.rstrip("_") in data:
            fields[name] = _decode(field_kind, data[name.rstrip("_")])
    try:
        return kind(**fields)
    except TypeError as error:
        raise DecodeError(str(error)) from None


@cache
def _keys(kind: Any) -> list[tuple[str, str]]:
    return [(field.name, field.name.rstrip("_")) for field in dataclasses.fields(kind)]


@cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


@cache
def _field_types(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)
