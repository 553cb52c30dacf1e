"""Logs of who had which item and when: grouping them by user, and their batches."""
