"""From checkpoints and modules to model folders."""
