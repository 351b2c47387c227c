"""Which JAX jaxscope works with."""

import re

OLDEST_JAX = "0.6.2"


def is_too_old(jax_version: str) -> bool:
    return _numbers(jax_version) < _numbers(OLDEST_JAX)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
