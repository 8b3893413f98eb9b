"""The writer of a timeline into the tables of DolphinScheduler 3.2.2."""
