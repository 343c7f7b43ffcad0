"""PyTorch on netkiln: an eager device, fused operators and a back end for `torch.compile`.

Importing this package changes nothing in PyTorch.
"""

from netkiln.base.extras import missing_extra
from netkiln.torch.releases import check_release

__all__ = ["register"]


def register(name: str = "kiln", *, cpu_fallback: bool = False) -> None:
    """Adds the device `name` to PyTorch, for the rest of this process. PyTorch allows one such device.

    An operator that netkiln lacks raises `NotImplementedError`. With `cpu_fallback` it warns, and runs on PyTorch's
    own kernels. Calling this again with the same name changes only that option.
    """
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise missing_extra("torch", "the PyTorch device") from None
    check_release(torch.__version__)
    from netkiln.torch.device import registration

    registration.register(name, cpu_fallback)
