"""Click models over an `EmbeddingBagCollection`. Each maps (dense [B, D], sparse) to logits [B]."""

from forerec.models.dcn import DCNv2
from forerec.models.deepfm import DeepFM
from forerec.models.dlrm import DLRM

__all__ = ["DLRM", "DCNv2", "DeepFM"]
