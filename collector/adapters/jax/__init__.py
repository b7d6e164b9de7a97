"""Following a JAX job."""
