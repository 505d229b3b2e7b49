"""The CPU backend: targets, schedules, kernel generators and instruction selection."""
