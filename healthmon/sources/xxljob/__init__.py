"""The source for XXL-JOB 2.2 to 3.5."""
