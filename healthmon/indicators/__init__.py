"""Computation of the four indicators from a workflow's runs and fire times."""
