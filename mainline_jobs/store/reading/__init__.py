"""The read-only queries behind the commands and the dashboard."""
