"""The registration of the example scheduler, which stands in for the edit of `healthmon/sources/__init__.py`."""

import pytest

from healthmon import sources


@pytest.fixture(scope="module", autouse=True)
def register_example_scheduler():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sources._IDENTIFYING_TABLES, "acme", ("acme_run",))
        patch.setitem(sources._READER_CLASSES, "acme", "docs.examples.acme_source:AcmeReader")
        yield
