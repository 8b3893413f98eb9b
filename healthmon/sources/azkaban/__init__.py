"""The source for Azkaban 3.x and 4.x."""
