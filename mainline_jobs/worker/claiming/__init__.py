"""How a group gets its jobs. Read "A claim" in docs/internals.md first, and then planner.py."""
