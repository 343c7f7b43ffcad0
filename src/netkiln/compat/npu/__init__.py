"""The names of torch_npu, Ascend's plug-in for PyTorch, for netkiln's device on an ordinary CPU."""
