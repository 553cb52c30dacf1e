"""Recommendation models whose embedding tables outgrow one device, or memory itself."""

__version__ = "0.1.0"
