"""Choosing a queue's next jobs, claiming them and writing their outcomes."""
