"""The fault campaign. `python -m soak --help` lists its parts."""
