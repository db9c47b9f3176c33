"""Small JAX programs whose time is the host's. Usage: jax_worker PROGRAM"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from benchmarks.timing.worker import serve


def eager() -> Iterator[int]:
    x = jnp.ones((256, 256))
    while True:
        for _ in range(1000):
            x = x + x
        x.block_until_ready()
        yield 1000


def jitted() -> Iterator[int]:
    @jax.jit
    def advance(position: jax.Array, speed: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        speed = speed - 0.01 * position
        return position + 0.01 * speed, speed, jnp.sum(speed * speed)

    position, speed = jnp.ones(1024), jnp.zeros(1024)
    while True:
        for _ in range(500):
            position, speed, energy = advance(position, speed)
        energy.block_until_ready()
        yield 500


if __name__ == "__main__":
    serve({"eager": eager, "jitted": jitted})
