"""Trajectories, dialects and token segments. Nothing here imports torch."""
