"""Hardware, the memory model, and the choices made from them."""
