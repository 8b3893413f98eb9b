"""The current state of all workflows, with their dependency graph, core status and teams."""
