"""The arithmetic of a micro-batch: packing, attention, fused layers and the head."""
