"""The run folder: its layout, lock, state and checkpoints."""
