"""Which `torch.distributed` backend a job gets when its user names none."""

from forerec.comm import ucc


def default_backend(device_type: str, single_host: bool) -> str:
    """UCC measured faster than Gloo within one host. Between hosts it has not been measured."""
    if device_type == "cuda":
        return "nccl"
    return ucc.NAME if single_host and ucc.status()[0] else "gloo"
