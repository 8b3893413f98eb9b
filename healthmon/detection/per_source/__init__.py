"""Detection rules that use the runs of one source only, and no core rules or teams."""
