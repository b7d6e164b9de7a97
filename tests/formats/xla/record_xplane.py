"""Run with JAX or TensorFlow, as `record_xplane.py jax|tensorflow LOG_DIR`: profiles steps 10 to 12 of a small job."""

import sys


def record_jax(log_dir):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def encode(x):
        with jax.named_scope("encoder"):
            return jnp.sin(x)

    x = jnp.ones((64, 64))
    encode(x).block_until_ready()
    with jax.profiler.trace(log_dir, create_perfetto_trace=True):
        for number in range(10, 13):
            with jax.profiler.StepTraceAnnotation("train", step_num=number):
                encode(x).block_until_ready()


def record_tensorflow(log_dir):
    import tensorflow as tf

    @tf.function
    def encode(x):
        with tf.name_scope("encoder"):
            return tf.sin(x)

    batches = iter(tf.data.Dataset.from_tensors(tf.ones((64, 64))).repeat())
    encode(next(batches))
    with tf.profiler.experimental.Profile(log_dir):
        for number in range(10, 13):
            with tf.profiler.experimental.Trace("train", step_num=number, _r=1):
                tf.cos(encode(next(batches)))


{"jax": record_jax, "tensorflow": record_tensorflow}[sys.argv[1]](sys.argv[2])
