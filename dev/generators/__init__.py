"""Generators of the committed dashboards and of the metrics reference."""
