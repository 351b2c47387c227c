"""Learn item embeddings with a contrastive loss.

The loss falls, then turns to NaN, though every value in the forward pass was finite.
"""

import jax
import jax.numpy as jnp
import numpy as np

ITEMS, TOPICS, WIDTH, BATCH = 1000, 2, 16, 32


def distance(a, b):
    squared = jnp.sum((a - b) ** 2, axis=-1)
    return jnp.sqrt(squared)


def contrastive_loss(table, left, right, similar):
    gap = distance(table[left], table[right])
    pull = similar * gap**2
    push = (1 - similar) * jax.nn.relu(1.0 - gap) ** 2
    return jnp.mean(pull + push)


@jax.jit
def train_step(table, batch):
    loss, grads = jax.value_and_grad(contrastive_loss)(table, *batch)
    return table - 8.0 * grads, loss


def sample_pairs(rng, topic):
    left, right = rng.integers(ITEMS, size=(2, BATCH))
    return left, right, (topic[left] == topic[right]).astype(np.float32)


def main():
    rng = np.random.default_rng(5)
    topic = rng.integers(TOPICS, size=ITEMS)
    table = jnp.asarray(rng.normal(size=(ITEMS, WIDTH)), jnp.float32)
    losses = []
    for step in range(1, 201):
        table, loss = train_step(table, sample_pairs(rng, topic))
        losses.append(loss)
        if step % 25 == 0:
            print(f"step {step:3}  loss {np.mean(losses[-25:]):.4f}")


if __name__ == "__main__":
    main()
