"""Track a cart from noisy positions. Press F5 to stop inside the compiled loop."""

import jax
import jax.numpy as jnp

MOTION = jnp.array([[1.0, 1.0], [0.0, 1.0]])
MOTION_NOISE = 0.01 * jnp.eye(2)
SENSOR_NOISE = 0.25


def update(belief, reading):
    mean, cov = belief
    mean = MOTION @ mean
    cov = MOTION @ cov @ MOTION.T + MOTION_NOISE
    surprise = reading - mean[0]
    gain = cov[:, 0] / (cov[0, 0] + SENSOR_NOISE)
    jax.debug.breakpoint()
    mean = mean + gain * surprise
    cov = cov - jnp.outer(gain, cov[0])
    return (mean, cov), mean


@jax.jit
def track(readings):
    prior = (jnp.zeros(2), jnp.eye(2))
    _, estimates = jax.lax.scan(update, prior, readings)
    return estimates


if __name__ == "__main__":
    position, speed = track(jnp.array([1.25, 1.75, 3.5, 4.0]))[-1]
    print(f"position {position:.2f}  speed {speed:.2f}")
