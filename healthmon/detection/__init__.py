"""The rules that produce and resolve findings."""
