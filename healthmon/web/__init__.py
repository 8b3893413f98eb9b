"""The HTTP server: web pages, the JSON API, metrics and probes."""
