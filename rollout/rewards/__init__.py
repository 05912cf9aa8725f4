"""What an episode earns."""
