"""The source for an in-house scheduler, defined by the user's SELECT statements."""
