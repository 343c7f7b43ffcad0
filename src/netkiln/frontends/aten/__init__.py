"""PyTorch's ATen operators as graphs. Its modules import torch, so nothing else imports them early."""

import threading

TRACING = threading.RLock()  # PyTorch keeps the state of a trace, and of loading a program, for the whole process
