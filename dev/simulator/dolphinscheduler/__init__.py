"""The differences of the other DolphinScheduler versions from 3.2.2, which the demo simulates."""
