"""Hardware, the memory model, and the choices made from them. Nothing here imports torch."""
