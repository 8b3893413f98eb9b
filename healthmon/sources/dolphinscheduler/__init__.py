"""The source for Apache DolphinScheduler 2.0 to 3.4."""
