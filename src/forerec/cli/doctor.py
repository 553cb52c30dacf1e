"""`forerec doctor`."""

import importlib.metadata
import platform
from typing import Any

from forerec.cli import options
from forerec.cli.output import show

PACKAGES = ("forerec", "torch", "numba", "numpy", "pyarrow", "safetensors")
_VECTOR_BITS = {"avx512f": 512, "avx": 256, "sse2": 128, "neon": 128}


def usable_devices() -> list[str]:
    """The device types that forerec has kernels for, and this machine has."""
    return ["cpu"]


def doctor(as_json: options.Json = False) -> None:
    """Show versions, vector width, threads, devices and transports, and what is missing."""
    import torch
    import torch.distributed as dist
    from llvmlite import binding

    from forerec.planner import Topology, format_size

    features = binding.get_host_cpu_features()
    transports = [
        name for name in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(name)
    ]
    missing = [] if "gloo" in transports else ["Gloo: --ranks needs a build of torch that has it"]
    if torch.cuda.is_available() and "cuda" not in usable_devices():
        missing.append("CUDA kernels: torch sees a GPU, but forerec runs on the CPU")
    facts: dict[str, Any] = {
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in PACKAGES},
        "cpu": binding.get_host_cpu_name(),
        "vector_bits": next((bits for name, bits in _VECTOR_BITS.items() if features.get(name)), None),
        "threads": torch.get_num_threads(),
        "memory": format_size(Topology().host_memory),
        "devices": usable_devices(),
        "transports": transports,
        "missing": missing,
    }
    show(facts, as_json)
