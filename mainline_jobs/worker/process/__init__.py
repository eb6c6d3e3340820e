"""A worker as an operating system's process: its boot, its signals, its supervisor and its exit."""
