"""The one exception for what a user can put right, and the exit statuses."""

BAD_INPUT = 2
RESUMABLE = 75  # EX_TEMPFAIL: the run was saved, and the same command carries on


class LaunchError(Exception):
    """Names the file, the line or key, the cause and what to do. Shown without a traceback."""
