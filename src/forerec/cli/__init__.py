"""The `forerec` command. Commands import what they need when they run, so none pays for another."""

from forerec.cli.app import main

__all__ = ["main"]
