"""Access to TorchRec and FBGEMM, which have no wheels for some platforms."""

import importlib
import os

import pytest


def import_peer(module):
    """The module, or a skip where the peer is not installed. With CI=true its absence is a failure."""
    if os.environ.get("CI") == "true":
        return importlib.import_module(module)
    return pytest.importorskip(module, reason="TorchRec and FBGEMM are not installed; they need Linux")
