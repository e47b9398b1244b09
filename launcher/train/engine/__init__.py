"""The optimizer and its ranks. Only this folder imports DeepSpeed."""
