"""Placing a lowered model on devices: partitioning by cost, running on XLA, and splitting the batch over replicas."""
