"""The checks, a file to a subject. Each reports what it finds, and repairs it in memory."""
