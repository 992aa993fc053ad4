"""One record a line, with every field."""

from collections.abc import Iterator

from egressproxy.trace.export.fields import dumps
from egressproxy.trace.export.selection import Selection


def render(selection: Selection) -> Iterator[str]:
    for record in selection.records():
        yield dumps(record) + "\n"
