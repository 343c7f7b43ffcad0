"""PyTorch's ATen operators as graphs. Its modules import torch, so nothing else imports them early."""
