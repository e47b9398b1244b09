"""Terminal output, metrics and the run's page."""
