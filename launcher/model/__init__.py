"""What a model is: its config, its family's traits, its weight files, an adapter and its base."""
