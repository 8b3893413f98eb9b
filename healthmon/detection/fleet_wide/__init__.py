"""Detection rules that use the config, the dependency graph or the state of a whole source."""
