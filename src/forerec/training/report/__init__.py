"""A run's report: one HTML file with no scripts, which fetches nothing."""
