"""Click models over an `EmbeddingBagCollection`. Each maps (dense [B, D], sparse) to logits [B].

With `outputs` above 1, the logits are [B, outputs].
"""

from forerec.models.dcn import DCNv2
from forerec.models.deepfm import DeepFM
from forerec.models.dlrm import DLRM
from forerec.models.mmoe import MMoE

__all__ = ["DLRM", "DCNv2", "DeepFM", "MMoE"]
