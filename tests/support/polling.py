"""A helper that polls a source as the service does, and accumulates its records."""

from healthmon.config.sources import SourceSettings
from healthmon.sources import open_source
from healthmon.utils.units import DAY


class PollingHarness:
    """A poller of one source. With `restarting`, each batch is read by a new instance that has only the cursor."""

    def __init__(self, url="", *, restarting=False, history=30 * DAY, **settings):
        self._settings = SourceSettings(**{"name": "test"} | ({"url": url} if url else {}) | settings)
        self._restarting, self._history = restarting, history
        self.source = open_source(self._settings)
        self.cursor = None
        self.runs, self.workflows, self.batches = {}, {}, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.source.close()

    def poll_source(self, now):
        """Read batches until none remains, store them in `batches`, and return the runs that they contain."""
        self.batches = []
        while not self.batches or self.batches[-1].has_more:
            if self._restarting:
                self.source.close()
                self.source = open_source(self._settings)
            batch, self.cursor = self.source.read_batch(self.cursor, now, now - self._history)
            self.batches.append(batch)
            if batch.catalog is not None:
                self.workflows = {workflow.key: workflow for workflow in batch.catalog}
            for key in batch.vanished:
                self.runs.pop(key, None)
            self.runs.update(((run.workflow, run.key), run) for run in batch.runs)
        return [run for batch in self.batches for run in batch.runs]

    def get_run(self, key):
        (matching_run,) = (run for run in self.runs.values() if run.key == str(key))
        return matching_run

    @property
    def health(self):
        return self.batches[-1].health

    @property
    def warnings(self):
        return [warning for batch in self.batches for warning in batch.warnings]


def poll_once(url="", now=None, **options):
    """Poll `url` once without a cursor, and return the closed PollingHarness."""
    with PollingHarness(url, **options) as poller:
        poller.poll_source(now)
    return poller
