"""The elements of a report, which is one HTML page that has no script and loads nothing.

All text from a run must go through `tag`, directly or by way of `table`, since that masks secrets
and escapes HTML.
"""

import base64
from collections.abc import Iterable, Sequence
from html import escape

from rllib_lite.errors.redaction import redacted
from rllib_lite.jobs.outputs import REPORT_TITLE, replacing
from rllib_lite.storage.places import Place

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
"""
_STYLE = """
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem;
       color: #1c1c1c; background: white }
h2 { margin-top: 2.2rem } p { color: #555 } img { width: 100% } div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid #ddd;
         white-space: pre-line }
pre { background: #f5f5f5; padding: .8rem; white-space: pre-wrap; overflow-wrap: anywhere }
.pair { display: grid; grid-template-columns: 1fr 1fr; gap: 1rem } .pair p { margin: 0 }
.pair pre { margin: .3rem 0; max-height: 24rem; overflow-y: auto }
</style>
"""


def write_page(parts: Iterable[str], out: Place, force: bool = False) -> None:
    """Write the HTML fragments `parts` as the page `out`. `force` lets it replace a user's file."""
    page = _HEAD + REPORT_TITLE + _STYLE + "\n".join(parts) + "\n"
    with replacing(out.absolute(), force) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def tag(name: str, text: object) -> str:
    """The element `name` around `text`, with secrets masked and HTML escaped."""
    return f"<{name}>{escape(redacted(str(text)))}</{name}>"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """A table that scrolls sideways in a narrow window."""
    lines = ["".join(tag("th", cell) for cell in header)]
    lines += ["".join(tag("td", cell) for cell in row) for row in rows]
    return "<div><table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"


def picture(svg: bytes, description: str) -> str:
    """An inline image. `description` is not escaped, so it must never be a user's text."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<img alt="{description}" src="{source}">'
