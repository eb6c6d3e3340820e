"""What an operator wants to know, read from the database alone. It feeds the commands, pages and JSON."""
