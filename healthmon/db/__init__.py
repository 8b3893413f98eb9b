"""Database access code that the sources, the store and the config share."""
