"""The back end for `torch.compile`: whole graphs are compiled."""
