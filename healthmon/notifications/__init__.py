"""The notification policy, routing, and the text of pages and digests."""
