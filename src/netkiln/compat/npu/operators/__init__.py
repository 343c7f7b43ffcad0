"""torch_npu's operators, with its arguments and its order of results. Importing this package adds `torch.ops.npu`."""

from netkiln.compat.npu.operators import attention, basic, experts, inference, layers, products, quantization  # noqa: F401
