"""Episodes: engines, tools, sandboxes, environments and rewards."""
