"""The trainer, its three objectives, and export."""
