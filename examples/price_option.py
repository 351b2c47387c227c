"""Price a European call by Monte Carlo, under Heston's stochastic volatility.

The price comes out as NaN: a plain Euler step can take the variance below zero.
"""

import jax
import jax.numpy as jnp
import numpy as np

DAYS, PATHS, DT = 252, 2000, 1 / 252
KAPPA, THETA, XI, RHO = 2.0, 0.04, 0.45, -0.7


def euler_step(state, noise):
    log_price, variance = state
    shock = RHO * noise[0] + (1 - RHO**2) ** 0.5 * noise[1]
    spread = jnp.sqrt(variance * DT)
    log_price = log_price - 0.5 * variance * DT + spread * noise[0]
    variance = variance + KAPPA * (THETA - variance) * DT + XI * spread * shock
    return (log_price, variance), None


@jax.jit
def call_price(spot, strike, noise):
    start = (jnp.full(PATHS, jnp.log(spot)), jnp.full(PATHS, THETA))
    (log_price, _), _ = jax.lax.scan(euler_step, start, noise)
    payoff = jnp.maximum(jnp.exp(log_price) - strike, 0.0)
    return payoff.mean()


if __name__ == "__main__":
    noise = np.random.default_rng(0).standard_normal((DAYS, 2, PATHS), np.float32)
    print(f"price {call_price(100.0, 105.0, noise):.3f}")
