"""Convert outputs to text that is compact and readable in a diff."""

import json
import re
from collections import defaultdict
from html.parser import HTMLParser

LINE_WIDTH = 160
INLINE_TAGS = {"a", "b", "code", "em", "i", "small", "span", "strong", "time", "option", "label", "button"}
CELL_TAGS = {"td", "th", "dd", "text"}
# These metrics measure the test's own process and database server.
VOLATILE_METRICS = re.compile(r"process_|healthmon_(scheduler_database_|source_poll_duration)")


def format_json(document):
    """Return equivalent JSON in the original key order, with short members packed into lines of `LINE_WIDTH`."""
    return _format_json_value(document, "") + "\n"


def _format_json_value(value, indent):
    text = json.dumps(value, ensure_ascii=False)
    if len(indent) + len(text) <= LINE_WIDTH or not isinstance(value, dict | list):
        return text
    inner_indent = indent + " "
    if isinstance(value, list):
        brackets, members = "[]", [_format_json_value(item, inner_indent) for item in value]
    else:
        brackets = "{}"
        members = [f"{json.dumps(key)}: {_format_json_value(item, inner_indent)}" for key, item in value.items()]
    lines = members[:1]
    for member in members[1:]:
        line = f"{lines[-1]}, {member}"
        if "\n" not in line and len(inner_indent) + len(line) <= LINE_WIDTH:
            lines[-1] = line
        else:
            lines.append(member)
    return f"{brackets[0]}\n{inner_indent}" + f",\n{inner_indent}".join(lines) + brackets[1]


def format_metrics(exposition):
    """Return the sorted samples, grouped under the labels that identify their source, project or workflow."""
    samples_by_subject = defaultdict(list)
    for line in exposition.splitlines():
        if not line.startswith("#"):
            name, label_text, value = re.fullmatch(r"(\w+)(?:\{(.*)\})? (\S+)", line).groups()
            labels = re.findall(r'\w+="(?:[^"\\]|\\.)*"', label_text or "")
            subject = [label for label in labels if label.startswith(("source=", "project=", "workflow=", "key="))]
            other_labels = ",".join(label for label in labels if label not in subject)
            series = f"{name}{{{other_labels}}}" if other_labels else name
            samples_by_subject[",".join(subject)].append(f"{series} {'*' if VOLATILE_METRICS.match(name) else value}")
    return "".join(
        f"{{{subject}}}\n" + "".join(f" {sample}\n" for sample in sorted(samples))
        for subject, samples in sorted(samples_by_subject.items())
    )


def extract_metric_metadata(exposition):
    """Return the HELP and TYPE lines of healthmon's own metrics."""
    return "".join(re.findall(r"^# \w+ healthmon_.*\n", exposition, re.MULTILINE))


def extract_page_text(html):
    """Return the text of a page, with one line for each block element or table row."""
    parser = _PageTextParser()
    parser.feed(html)
    lines = (" ".join(line.split()).removeprefix("| ") for line in "".join(parser.fragments).split("\n"))
    return "".join(f"{line}\n" for line in lines if line.strip("|"))


class _PageTextParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.fragments = []
        self._is_in_style = False

    def handle_starttag(self, tag, attributes):
        self._is_in_style = tag == "style"
        self.fragments.append(" " if tag in INLINE_TAGS else " | " if tag in CELL_TAGS else "\n")

    def handle_endtag(self, tag):
        self._is_in_style = False
        if tag not in INLINE_TAGS | CELL_TAGS:
            self.fragments.append("\n")

    def handle_data(self, data):
        if not self._is_in_style:
            self.fragments.append(data.replace("\n", " "))
