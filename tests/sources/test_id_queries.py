"""Tests of the id predicates."""

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from healthmon.sources.id_queries import build_id_filter, merge_ranges
from tests.support.query_plans import assert_no_scans

TABLE = sa.Table("runs", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), sa.Column("job", sa.Integer))
ID = TABLE.c.id


@pytest.fixture
def connection():
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as connection:
        TABLE.create(connection)
        yield connection


def insert_rows(connection, ids):
    connection.execute(TABLE.insert(), [{"id": row_id, "job": 0} for row_id in ids])


@pytest.mark.parametrize(
    "ids",
    [[], [5], [1, 2, 4, 900], [base_id + offset for base_id in range(1, 40_000, 50) for offset in (0, 2)]],
    ids=len,
)
def test_build_id_filter_selects_exactly_the_given_ids(connection, ids):
    insert_rows(connection, {*range(1, 1000), *ids})
    assert sorted(connection.scalars(sa.select(ID).where(build_id_filter(ID, ids)))) == ids


@given(st.sets(st.integers(0, 500)), st.integers(0, 5), st.integers(1, 6))
def test_merged_ranges_respect_the_limit_and_cover_every_id(ids, max_gap, max_ranges):
    ranges = merge_ranges(((row_id, row_id) for row_id in ids), max_gap, max_ranges)
    assert len(ranges) <= max_ranges
    assert all(any(low <= row_id <= high for low, high in ranges) for row_id in ids)


@pytest.mark.parametrize("server", ["postgres", "mariadb"])
def test_an_id_filter_uses_the_index_and_the_plan_check_detects_a_scan(request, server):
    url = request.getfixturevalue(server).create_database()
    with sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT").connect() as connection:
        TABLE.create(connection)
        insert_rows(connection, range(1, 5000))
        by_id, by_job = (
            sa.select(TABLE).where(where) for where in (build_id_filter(ID, [1, 3, 4000]), TABLE.c.job == 1)
        )
        assert len(assert_no_scans(url, ["runs"], lambda: connection.execute(by_id).all())) == 3
        with pytest.raises(AssertionError, match="scans runs"):
            assert_no_scans(url, ["runs"], lambda: connection.execute(by_job).all())
        with pytest.raises(AssertionError, match="scans runs"):
            assert_no_scans(url, ["runs"], lambda: connection.execute(sa.select(TABLE).where(ID > 3000)).all())
