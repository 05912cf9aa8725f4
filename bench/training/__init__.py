"""An optimiser step in tooltune, TRL and ms-swift, side by side."""
