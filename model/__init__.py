"""Models, adapters, and log-probs over a tree of shared prefixes."""
