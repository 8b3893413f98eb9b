"""The alert engine, which runs fleet-wide detection, incident grouping and the notification policy in order."""
