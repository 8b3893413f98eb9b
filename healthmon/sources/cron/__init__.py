"""The source for cron, which reads files instead of a database."""
