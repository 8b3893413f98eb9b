"""Extensions of the demo's simulator: other versions and databases, more faults and scenarios, and the test oracle."""
