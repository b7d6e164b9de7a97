"""Following a PyTorch job, through `TorchAdapter` or `opcollector exec`."""
