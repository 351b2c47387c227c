"""Bulky parts of a run as one string each, through zlib and then base64."""

import base64
import zlib

_MAX_UNPACKED_BYTES = 2**28


def pack(text: str) -> str:
    return pack_bytes(text.encode(errors="replace"))


def pack_bytes(data: bytes, level: int = -1) -> str:
    return base64.b64encode(zlib.compress(data, level)).decode("ascii")


def unpack(packed: str) -> str | None:
    data = unpack_bytes(packed)
    return None if data is None else data.decode(errors="replace")


def unpack_bytes(packed: str) -> bytes | None:
    try:
        return zlib.decompressobj().decompress(base64.b64decode(packed), _MAX_UNPACKED_BYTES)
    except (ValueError, zlib.error):
        return None
