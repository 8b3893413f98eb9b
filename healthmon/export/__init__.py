"""Metric definitions, and their export to Prometheus, Open-Falcon and Grafana."""
