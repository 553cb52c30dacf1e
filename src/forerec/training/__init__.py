"""Runs: training a built-in model on a log, and scoring logs with it."""
