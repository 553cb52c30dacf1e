"""First values for PyTorch layers that were built on the meta device. Nothing here knows of tables."""

from forerec.meta.resets import check_attributes, materialise

__all__ = ["check_attributes", "materialise"]
