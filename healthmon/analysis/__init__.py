"""One-shot drivers that read the sources without the store: snapshot, replay, backfill and diff."""
