"""For random functions and calls, a hover shows what `jax.make_jaxpr` gives."""

import os
import random
import re

import jax
import jax.numpy as jnp
import pytest

SEED = int(os.environ.get("JAXSCOPE_TEST_SEED", "0"))
COUNT = int(os.environ.get("JAXSCOPE_TEST_PROGRAMS", "25"))
NAMES = ["pred", "label", "w", "b", "z", "alpha"]
OPERATIONS = [
    ("jnp.concatenate([{0}[N:N+2], {1}[:2]])", "0", "1"),
    ("jnp.roll({0}, N, 0) - {1}", "1", "2"),
    ("jnp.cumsum({0}, N) / {1}", "0", "1"),
    ("jax.lax.cummax({0}, 0, reverse=N) * {1}", "False", "True"),
    ("jax.lax.rev({0}, (N,)) + {1}", "0", "1"),
    ("jnp.einsum('N,jk->ik', {0}, {1})", "ij", "ji"),
    ("jax.nn.N({0}) - {1}", "relu", "softplus"),
    ("{0} ** N - {1}", "2", "3"),
    ("jax.lax.pad({0}[1:], 0.0, [(N, 1 - N, 0), (0, 0, 0)]) + {1}", "0", "1"),
    ("jax.lax.sort({0}, N) - {1}", "0", "1"),
    ("jax.lax.scan(lambda c, x: (c + x, c), {0}[0], {1}, reverse=N)[1]", "False", "True"),
    ("{0}.at[jnp.arange(4)].get(mode='N') + {1}", "clip", "fill"),
]


def program(choice):
    """Its text, the same with one setting changed, and its parameters in order."""
    names = choice.sample(NAMES, choice.randint(2, 4))
    cut = choice.randint(1, len(names))
    signature = ", ".join([*names[:cut], *["*"] * (cut < len(names)), *names[cut:]])
    template, one, other = choice.choice(OPERATIONS)
    shuffled = choice.sample(names, len(names))
    body = " + ".join([f"({template.format(*shuffled)})", *(f"{n}.sum()" for n in shuffled[2:])])
    keywords = choice.sample(names[1:], len(names) - 1)
    call = ", ".join(["jnp.ones((4, 4))", *(f"{name}=jnp.ones((4, 4))" for name in keywords)])
    caller = choice.choice(
        [f"f({call})", f"jax.jit(f)({call})", f"jax.vmap(lambda _: f({call}))(jnp.ones(2))"]
    )
    texts = (
        f"def f({signature}):\n    return {body.replace('N', n)}\n{caller}\n" for n in (one, other)
    )
    return *texts, names


def canonical(text):
    """With each variable named by the order in which its own jaxpr binds it."""
    scopes, count = [{}], iter(range(10**6))

    def rename(match):
        if match[0] == "{":
            scopes.append({})
        elif match[0] == "}":
            scopes.pop()
        elif match[1]:
            scopes[-1][match[0]] = f"v{next(count)}"
        return scopes[-1].get(match[0], match[0])

    return re.sub(
        r"[{}]|(?<![\w=])[a-z]\w*(?![\w=\[])(?=(:\w+\[)?)", rename, " ".join(text.split())
    )


@pytest.mark.parametrize("seed", range(SEED, SEED + COUNT))
def test_it_is_the_functions_own_jaxpr_and_its_start_omits_no_setting(trace, seed):
    text, changed, names = program(random.Random(seed))
    exec(text.rsplit("\n", 2)[0], scope := {"jax": jax, "jnp": jnp})
    in_order = lambda *arrays: scope["f"](**dict(zip(names, arrays)))  # noqa: E731
    expected = jax.make_jaxpr(in_order)(*[jnp.ones((4, 4))] * len(names))
    assert canonical(trace(text).text) == canonical(str(expected))
    hover = trace(text, ir="preview").text
    assert re.findall(r"(\w+):f32", hover.split("\n")[0].partition(";")[2]) == names
    assert hover != trace(changed, ir="preview").text
