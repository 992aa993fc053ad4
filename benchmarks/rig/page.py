"""Results as Markdown, and their places in docs/performance.md."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def verdict(target, met):
    return f"{target}: {'met' if met else '**missed**'}"


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return (
        f"{cores} cores of {model[1] if model else platform.machine()}, Linux, "
        f"Python {platform.python_version()}, mitmproxy {version('mitmproxy')}"
    )


def publish(name, text, *, write):
    """Print `text`. With `write`, it also replaces what stands between the page's two comments of that name."""
    print(text)
    if write:
        page, start, end = DOCS / "performance.md", f"<!-- {name} -->\n", f"<!-- /{name} -->"
        before, _, rest = page.read_text().partition(start)
        page.write_text(f"{before}{start}{text}\n{rest[rest.index(end) :]}")


def chart(panels):
    """An SVG with one group of bars for each `(title, {name: value})`."""
    parts, y = [], 8
    for title, values in panels:
        parts.append(f'<text x="12" y="{y + 16}" font-weight="600">{title}</text>')
        y += 26
        for name, value in values.items():
            width, colour = 400 * value / max(values.values()), "#0969da" if "egressproxy" in name else "#afb8c1"
            parts.append(f'<text x="150" y="{y + 12}" text-anchor="end">{name}</text>')
            parts.append(f'<rect x="158" y="{y}" width="{width:.0f}" height="15" fill="{colour}"/>')
            parts.append(f'<text x="{164 + width:.0f}" y="{y + 12}">{number(value)}</text>')
            y += 20
        y += 8
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="630" height="{y}" font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])
