"""PyTorch on netkiln."""
