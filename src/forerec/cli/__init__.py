"""The `forerec` command. Commands import what they need when they run, so that help is quick."""

from forerec.cli.app import main

__all__ = ["main"]
