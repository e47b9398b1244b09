"""Checks on a model folder, each with its repair, and the proof that follows."""
