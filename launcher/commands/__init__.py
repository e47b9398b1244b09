"""One module per group of commands. Each imports nothing heavy until it runs."""
