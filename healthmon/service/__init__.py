"""The daemon behind `healthmon serve`: polling, alerting, delivery and their timers."""
