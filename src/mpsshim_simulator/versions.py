"""Versions of torch and macOS, as (major, minor) pairs."""

import sys

Version = tuple[int, int]

# The open ends of a range of versions.
EARLIEST: Version = (0, 0)
LATEST: Version = (sys.maxsize, 0)


def torch_version() -> Version:
    """The installed torch's release. A nightly counts as the release that it leads to."""
    import torch

    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def parse_macos(text: str) -> Version | None:
    """Read a version as people type it ("14", "macOS 15.1.2"); None if it is not one."""
    parts = text.lower().removeprefix("macos").strip().replace(",", ".").split(".")
    if not all(part.isdecimal() for part in parts):
        return None
    return int(parts[0]), int(parts[1]) if parts[1:] else 0
