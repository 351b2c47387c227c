"""Tell three spirals apart with a small network. Nothing goes wrong: read the inlay hints."""

import jax
import jax.numpy as jnp
import numpy as np

CLASSES, HIDDEN, BATCH = 3, 32, 64


def predict(params, points):
    hidden = jnp.tanh(points @ params["w1"] + params["b1"])
    logits = hidden @ params["w2"] + params["b2"]
    return jax.nn.log_softmax(logits)


def cross_entropy(params, points, labels):
    log_probs = predict(params, points)
    targets = jax.nn.one_hot(labels, CLASSES)
    return -jnp.sum(targets * log_probs) / len(labels)


@jax.jit
def train_step(params, points, labels):
    loss, grads = jax.value_and_grad(cross_entropy)(params, points, labels)
    return jax.tree.map(lambda p, g: p - 0.5 * g, params, grads), loss


def init(key):
    first, second = jax.random.split(key)
    return {
        "w1": 2.0 * jax.random.normal(first, (2, HIDDEN)),
        "b1": jnp.zeros(HIDDEN),
        "w2": jax.random.normal(second, (HIDDEN, CLASSES)) / HIDDEN**0.5,
        "b2": jnp.zeros(CLASSES),
    }


def spirals(rng):
    labels = rng.integers(CLASSES, size=BATCH)
    radius = rng.uniform(0.1, 1.0, BATCH)
    angle = 2 * np.pi * labels / CLASSES + 4 * radius + rng.normal(0, 0.2, BATCH)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1), labels


def main():
    rng = np.random.default_rng(0)
    params = init(jax.random.key(0))
    for step in range(1, 501):
        params, loss = train_step(params, *spirals(rng))
        if step % 100 == 0:
            print(f"step {step}  loss {loss:.4f}")


if __name__ == "__main__":
    main()
