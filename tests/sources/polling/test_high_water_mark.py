"""Tests of the high-water mark of an auto-increment id."""

import msgspec
import pytest
import sqlalchemy as sa

from healthmon.sources.polling import RowQuery
from healthmon.sources.polling.high_water_mark import GAP_TIMEOUT_SECONDS, HighWaterMark

TABLE = sa.Table("runs", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), sa.Column("job", sa.Integer))
ID = TABLE.c.id
QUERY = RowQuery("runs", sa.select(ID), int, ID, [TABLE.c.job])


@pytest.fixture
def connection():
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as connection:
        TABLE.create(connection)
        yield connection


def insert_rows(connection, ids, job=0):
    connection.execute(TABLE.insert(), [{"id": row_id, "job": job} for row_id in ids])


def read_unseen_ids(connection, high_water_mark, now):
    ids = connection.scalars(sa.select(ID).where(high_water_mark.build_unseen_filter(ID)).order_by(ID)).all()
    high_water_mark.record_ids(ids, now)
    return ids


def test_an_id_gap_is_queried_until_its_timeout_even_after_a_restart(connection):
    insert_rows(connection, [1, 3])
    high_water_mark = HighWaterMark.create_at_end(connection, ID, now=0)
    insert_rows(connection, [2, 7])
    assert read_unseen_ids(connection, high_water_mark, now=10) == [2, 7]
    high_water_mark = msgspec.json.decode(msgspec.json.encode(high_water_mark), type=HighWaterMark)
    insert_rows(connection, [5])
    assert read_unseen_ids(connection, high_water_mark, now=20) == [5]
    assert read_unseen_ids(connection, high_water_mark, now=10 + GAP_TIMEOUT_SECONDS) == []
    assert (high_water_mark.max_id, high_water_mark.gaps) == (7, [])


def test_a_restore_is_detected_even_when_new_ids_exceed_the_high_water_mark(connection):
    insert_rows(connection, [1, 2])
    high_water_mark = HighWaterMark.create_at_end(connection, ID, now=0)
    high_water_mark.record_row_fingerprint(connection, QUERY)
    assert not high_water_mark.has_regressed(connection, QUERY)
    connection.execute(TABLE.delete().where(ID == 2))
    assert high_water_mark.has_regressed(connection, QUERY)
    insert_rows(connection, [2, 3], job=9)
    assert high_water_mark.has_regressed(connection, QUERY)
