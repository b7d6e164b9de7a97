"""Following a TensorFlow job."""
