"""Speed beside TorchRec and FBGEMM. Run `python -m benchmarks --help`."""
