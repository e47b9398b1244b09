"""DeepSpeed's engine, the optimizer and the ranks. Only this folder imports DeepSpeed."""
