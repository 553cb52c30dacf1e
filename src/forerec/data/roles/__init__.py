"""Deciding what each column is, from the options, its name and its values."""
