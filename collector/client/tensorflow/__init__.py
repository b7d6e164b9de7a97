"""TensorFlow's messages as recordings."""
