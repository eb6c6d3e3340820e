"""Answers to operators' questions, read from the database alone. The commands and the dashboard show them."""
