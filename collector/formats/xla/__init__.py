"""The traces of JAX, TensorFlow 2 and XLA."""
