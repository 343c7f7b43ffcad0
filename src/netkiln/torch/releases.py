"""The releases of PyTorch whose private interfaces the device has been tested with."""

from netkiln.base.errors import UnsupportedError

TESTED = ("2.13", "2.14")


def check_release(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in TESTED:
        raise UnsupportedError(
            f"netkiln's device rests on PyTorch's private interfaces, and works with {' and '.join(TESTED)}, not with "
            f"{version}. torch.compile(backend='netkiln') and exported programs do not need it."
        )
