"""What a worker does beside running jobs: heartbeats, schedules, rescue and pruning."""
