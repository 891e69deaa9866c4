"""Add the Python-level parts of a macOS build of torch that a Linux build leaves out."""

import platform
from typing import Any

import torch

from .versions import Version

_MPS_TYPE = 13  # c10::DeviceType::MPS


def install(torch_version: Version, macos: Version) -> None:
    """Make torch and `platform` report the device and its Mac."""
    core: Any = torch._C
    core._has_mps = True
    core._mps_isCaptureEnabled = core._mps_isCapturing = lambda: False
    if torch_version >= (2, 9):
        core._mps_get_name = lambda: "Simulated MPS"
        core._mps_get_core_count = lambda: 1
    if hasattr(torch.mps, "current_stream"):  # the class behind it is compiled out
        stream = torch.Stream(stream_id=0, device_index=0, device_type=_MPS_TYPE)
        setattr(torch.mps, "current_stream", lambda device=None: stream)  # noqa: B010
    if torch_version <= (2, 6):
        setattr(torch, "Generator", _generator_class(torch.Generator))  # noqa: B010
    setattr(torch.UntypedStorage, "mps", _storage_to_mps)  # noqa: B010
    setattr(platform, "processor", lambda: "arm")  # noqa: B010 - Lightning checks it for MPS
    release = (f"{macos[0]}.{macos[1]}", ("", "", ""), "arm64")
    setattr(platform, "mac_ver", lambda *defaults, **named: release)  # noqa: B010
    # torch caches `is_available()`, and may have been asked before there was a device.
    for function in vars(torch.backends.mps).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()
    if hasattr(torch.backends.mps, "_init"):
        torch.backends.mps._init()  # torch's own Python kernels for MPS


def _storage_to_mps(storage: torch.UntypedStorage) -> Any:
    """`UntypedStorage.mps`, which `torch.load` calls."""
    if storage.device.type == "mps":
        return storage
    target = torch.empty(storage.nbytes(), dtype=torch.uint8, device="mps")
    return target.untyped_storage().copy_(storage)


def _generator_class(real: type[torch.Generator]) -> type:
    """`torch.Generator`, with the branch for MPS that older releases compile out."""

    class Constructor(type):
        def __call__(cls, device: Any = "cpu") -> torch.Generator:
            if not str(device).startswith("mps"):
                return real(device)
            generator = torch.mps._get_default_mps_generator().clone_state()
            return generator.manual_seed(real().initial_seed())

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    return Constructor("Generator", (real,), {"__module__": "torch"})
