"""The dumps of PyTorch's flight recorder."""
