"""Grouping of findings into incidents, the impact of each incident, and silences."""
