"""Health indicators, paging and a daily digest for batch schedulers."""
