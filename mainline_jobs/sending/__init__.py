"""Sending a job: `prepare` checks and encodes a message, a writer stores it, and `sender` joins the two."""
