"""The promises that the simulation checks. Any breach raises `Violation`."""
