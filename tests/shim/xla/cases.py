"""JAX programs for test_jax.py. They are large in bytes and tiny in operations."""

import ctypes
import json
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import forks

from benchmarks import gpusim
from benchmarks.figures import VMM_CALLS

MIB = 1 << 20
STEPS = 24


def finish(value):
    print(json.dumps(value), flush=True)


def calls(*names):
    counts = gpusim.counts().calls
    return sum(counts.get(name, 0) for name in names)


def spare_in_the_default_pool():
    driver = ctypes.CDLL("libcuda.so.1")
    pool, reserved, used = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_uint64()
    assert driver.cuDeviceGetDefaultMemPool(ctypes.byref(pool), 0) == 0
    for attribute, value in ((7, used), (5, reserved)):
        assert driver.cuMemPoolGetAttribute(pool, attribute, ctypes.byref(value)) == 0
    return reserved.value - used.value


def is_legacy_ipc_capable():
    array, capable, attribute = of_size(1).block_until_ready(), ctypes.c_int(), 10
    address = ctypes.c_uint64(array.unsafe_buffer_pointer())
    ask = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
    assert ask(ctypes.byref(capable), attribute, address) == 0
    return capable.value == 1


def range_of_an_odd_buffer():
    array = jnp.ones(3_000_001, jnp.uint8).block_until_ready()
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    address = ctypes.c_uint64(array.unsafe_buffer_pointer())
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemGetAddressRange_v2(ctypes.byref(base), ctypes.byref(size), address) == 0
    return base.value, size.value


def result_of_asking_about_a_freed_buffer():
    """XLA aborts if the driver cannot name the device at either end of a copy."""
    array = of_size(1).block_until_ready()
    address, device_ordinal = ctypes.c_uint64(array.unsafe_buffer_pointer()), 9
    array.delete()
    ask = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
    return ask(ctypes.byref(ctypes.c_int()), device_ordinal, address)


def of_size(mib, sharding=None):
    return jnp.ones((mib * 256, 1024), device=sharding)


def by_rows():
    return NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))


def train(donate=(), sharding=None):
    """Adam on 176 MiB of parameters."""
    optimizer = optax.adam(1e-3)

    @partial(jax.jit, donate_argnums=donate)
    def step(parameters, state, batch):
        def loss_of(weights):
            return sum(jnp.tanh(each * batch).mean() for each in weights)

        loss, gradients = jax.value_and_grad(loss_of)(parameters)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, loss

    forwarded = calls("cuMemAllocFromPoolAsync", "cuMemAllocAsync", "cuMemAlloc")
    parameters = [of_size(mib, sharding) for mib in (100, 50, 26)]
    state = optimizer.init(parameters)
    losses, mapping_calls = [], []
    for _ in range(STEPS):
        parameters, state, loss = step(parameters, state, np.ones(1024, np.float32))
        losses.append(loss.block_until_ready())
        mapping_calls.append(calls(*VMM_CALLS))
    finish(
        {
            "late mapping calls": mapping_calls[-1] - mapping_calls[3],
            "forwarded": calls("cuMemAllocFromPoolAsync", "cuMemAllocAsync", "cuMemAlloc")
            - forwarded,
            "spare": spare_in_the_default_pool(),
            "stats": [device.memory_stats() for device in jax.devices()],
        }
    )


def train_donating():
    train(donate=(0, 1))


def train_sharded():
    train(sharding=by_rows())


def train_layers(keep=False):
    """A new batch for each step, an output besides the state, and no donation."""
    optimizer = optax.adam(1e-3)

    @jax.jit
    def step(parameters, state, batch):
        def loss_of(weights):
            hidden = batch
            for layer in weights:
                hidden = jnp.tanh(hidden @ layer)
            return hidden.mean(), hidden

        gradients, hidden = jax.grad(loss_of, has_aux=True)(parameters)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, hidden

    parameters = [jnp.ones((4096, 4096)) for _ in range(4)]
    state, kept = optimizer.init(parameters), []
    for _ in range(12):
        parameters, state, hidden = step(parameters, state, jnp.ones((2048, 4096)))
        kept.append(hidden.block_until_ready() if keep else None)
        hidden.block_until_ready()


def train_layers_and_keep():
    train_layers(keep=True)


def keep_outputs(sharding=None):
    predict = jax.jit(lambda weights, batch: weights * batch)
    weights, outputs = of_size(64, sharding), []
    for _ in range(STEPS):
        output = predict(weights, np.ones(1024, np.float32))
        outputs.append(output.block_until_ready())


def keep_sharded_outputs():
    keep_outputs(by_rows())


def keep_outputs_until_full():
    predict = jax.jit(lambda weights, batch: weights * batch)
    weights, outputs = of_size(4096), []
    try:
        while True:
            outputs.append(predict(weights, np.ones(1024, np.float32)).block_until_ready())
    except jax.errors.JaxRuntimeError as error:
        finish(str(error))


def recompile():
    """Each compiled program keeps a constant of its own."""
    table = np.arange(1 << 16, dtype=np.float32).reshape(256, 256)

    @partial(jax.jit, static_argnums=1)
    def shift(weights, number):
        return weights + (table + number)

    weights = jnp.ones((256, 256))
    for number in range(12):
        weights = shift(weights, number).block_until_ready()


def sharded_function_does_not_fit():
    @jax.jit
    def double(weights):
        return weights * 2, weights[:, :512].astype(jnp.bfloat16)

    try:
        jax.block_until_ready(double(of_size(80 * 1024, by_rows())))
    except jax.errors.JaxRuntimeError as error:
        finish(str(error))


def autotune():
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=4"
    jax.jit(lambda x: x @ x)(np.ones((16, 16), np.float32)).block_until_ready()
    finish(jax.devices()[0].memory_stats()["num_allocs"])


def describe():
    """What the program can see of its allocator."""
    compiled = jax.jit(lambda x: jnp.tanh(x).sum()).lower(of_size(64)).compile()
    finish(
        {
            "stats": jax.devices()[0].memory_stats(),
            "scratch": compiled.memory_analysis().temp_size_in_bytes,
            "legacy_ipc": is_legacy_ipc_capable(),
            "odd_range": range_of_an_odd_buffer(),
            "query": result_of_asking_about_a_freed_buffer(),
            "allocator variable": os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR"),
        }
    )


def features():
    """What needs more of the simulator than a launch: constants, libraries, loops, collectives."""
    constant = np.arange(1024, dtype=np.float32)
    values = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
    on_device = jax.device_put(values)

    def several(x):
        images, filters = x[:4].reshape(4, 16, 8, 8), x[:4].reshape(16, 16, 4, 4)
        scanned = jax.lax.scan(lambda total, row: (total + row, total), x[0], x[:4])[1]
        chosen = jax.lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x + constant)
        return chosen @ x, scanned, jax.lax.conv(images, filters, (1, 1), "SAME")

    for _ in range(2):
        jax.block_until_ready(jax.jit(several)(on_device))
    jax.jit(jnp.sum)(jax.device_put(values, by_rows())).block_until_ready()
    finish(np.array_equal(jax.device_put(on_device, jax.devices()[1]), values))


forks.serve(globals())
