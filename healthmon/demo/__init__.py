"""The DolphinScheduler simulator behind `healthmon demo`."""
