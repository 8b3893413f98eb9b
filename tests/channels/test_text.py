"""Tests of the truncation of text to a channel's limit."""

from hypothesis import given
from hypothesis import strategies as st

from healthmon.channels.text import truncate_text


def test_text_is_truncated_at_a_line_boundary_with_the_omitted_line_count():
    text = "\n".join(f"workflow {number}" for number in range(10, 30))
    expected_prefix = "workflow 10\nworkflow 11\nworkflow 12\nworkflow 13"
    assert truncate_text(text, 105, "en") == f"{expected_prefix}\n… Too long for this channel. Lines left out: 16."


@given(st.text("a订😀\n", max_size=200), st.integers(80, 300), st.sampled_from(["en", "zh"]))
def test_the_result_is_within_the_limit_and_is_unchanged_or_a_prefix_with_a_note(text, max_size, language):
    truncated = truncate_text(text, max_size, language)
    assert len(truncated.encode()) <= max_size
    if len(text.encode()) <= max_size:
        assert truncated == text
    else:
        prefix, _, note = truncated.rpartition("\n")
        assert text.startswith(prefix) and note.startswith("…")
