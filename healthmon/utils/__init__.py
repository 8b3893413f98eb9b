"""Functions and data structures that depend on no other healthmon package."""
