"""Model loading, packing, attention, loss, the loop and checkpoints."""
