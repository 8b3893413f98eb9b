"""Comparison of the workflows that run on two schedulers during a migration."""
