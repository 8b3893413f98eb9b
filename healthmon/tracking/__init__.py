"""The in-memory state of each source and workflow, and the changes that a batch makes to it."""
