"""Encoded rows in memory and on disk, and their division into batches."""
