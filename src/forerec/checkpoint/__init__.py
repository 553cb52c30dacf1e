"""Checkpoints that do not depend on the plan, and plain state dicts of sharded models."""

from forerec.checkpoint.folder import has_checkpoint
from forerec.checkpoint.full import full_state_dict, load_full_state_dict
from forerec.checkpoint.loading import load
from forerec.checkpoint.saving import save

__all__ = ["full_state_dict", "has_checkpoint", "load", "load_full_state_dict", "save"]
