"""Outbound network calls, with a total timeout, the environment's proxies, and errors that contain no secret."""
