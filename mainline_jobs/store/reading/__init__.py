"""The queries that only look."""
