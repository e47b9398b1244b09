"""Loading a trained result, generation, chat and evaluation."""
