"""Policy gradients as one compiled loop, over four seeds. It knows nothing of jaxscope.

python one_loop.py UPDATES healthy|faulty

The policy's spread shrinks at each update. In a faulty run it passes zero late, seed after seed.
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp

WORLDS, HORIZON, MINIBATCHES, WIDTH = 32, 32, 4, 32


def act(policy: Any, position: Any) -> Any:
    return (jnp.tanh(position @ policy["hidden"]) @ policy["out"])[..., 0]


def log_density(policy: Any, position: Any, force: Any) -> Any:
    error = (force - act(policy, position)) / policy["spread"]
    return -0.5 * error**2 - jnp.log(policy["spread"])


def roll_out(policy: Any, start: Any, key: Any) -> Any:
    def move(position: Any, noise: Any) -> Any:
        force = act(policy, position) + policy["spread"] * noise
        speed = 0.9 * position[:, 1] + 0.1 * jnp.tanh(force)
        later = jnp.stack([position[:, 0] + 0.1 * speed, speed], axis=1)
        return later, (position, force, -(later[:, 0] ** 2))

    _, (positions, forces, rewards) = jax.lax.scan(
        move, start, jax.random.normal(key, (HORIZON, WORLDS))
    )
    _, returns = jax.lax.scan(
        lambda a, r: (0.95 * a + r,) * 2, rewards[0] * 0, rewards, reverse=True
    )
    return positions, forces, returns


def train(key: Any, shrinking: Any, updates: int) -> Any:
    def improve(policy: Any, batch: Any) -> Any:
        positions, forces, returns = batch
        advantages = jax.nn.standardize(returns, axis=None)
        value, grads = jax.value_and_grad(
            lambda p: -(log_density(p, positions, forces) * advantages).mean()
        )(policy)
        later = jax.tree.map(lambda p, g: p - 1e-3 * jnp.tanh(g), policy, grads)
        return later | {"spread": policy["spread"] - shrinking + 0 * value}, value

    def update(policy: Any, key: Any) -> Any:
        first, second = jax.random.split(key)
        data = roll_out(policy, jax.random.uniform(first, (WORLDS, 2), minval=-1), second)
        batches = jax.tree.map(lambda x: x.reshape(MINIBATCHES, -1, *x.shape[2:]), data)
        policy, values = jax.lax.scan(improve, policy, batches)
        return policy, values.mean()

    a, b, c = jax.random.split(key, 3)
    hidden, out = jax.random.normal(a, (2, WIDTH)), jax.random.normal(b, (WIDTH, 1)) / WIDTH
    policy = {"hidden": hidden, "out": out, "spread": jnp.ones(())}
    return jax.lax.scan(update, policy, jax.random.split(c, updates))


if __name__ == "__main__":
    count = int(sys.argv[1])
    lifetimes = jnp.array([1.2, 0.95, 0.9, 0.99]) + (sys.argv[2] == "healthy")
    rates = 1 / (MINIBATCHES * count * lifetimes + 0.5)
    seeds = jax.random.split(jax.random.key(0), 4)
    _, losses = jax.jit(jax.vmap(lambda *args: train(*args, count)))(seeds, rates)
    print(losses[:, -1])
