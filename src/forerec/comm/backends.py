"""Which `torch.distributed` backend a job gets when its user names none."""

from forerec.comm import ucc

UCC_ON_ONE_HOST = False  # Whether it measured faster than Gloo there. Between hosts it has not.


def default_backend(device_type: str, single_host: bool) -> str:
    if device_type == "cuda":
        return "nccl"
    return ucc.NAME if UCC_ON_ONE_HOST and single_host and ucc.status()[0] else "gloo"
