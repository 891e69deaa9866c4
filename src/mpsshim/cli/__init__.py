"""The `mpsshim` command."""

from mpsshim.cli.command import main as main
