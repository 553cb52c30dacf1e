"""The transforms that are fitted to a log, and turn its cells into dense inputs and rows of tables."""
