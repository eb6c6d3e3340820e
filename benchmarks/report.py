"""Medians as Markdown tables, and the drain rates as a chart."""

from collections.abc import Mapping

Results = Mapping[str, Mapping[str, float]]


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.{1 if value >= 10 else 2}f}"


def table(results: Results) -> str:
    """A column for each peer, and a row for each figure."""
    names = dict.fromkeys(name for figures in results.values() for name in figures)
    rows = [["", *results], ["---", *["--:"] * len(results)]]
    rows += [[name, *(number(figures.get(name)) for figures in results.values())] for name in names]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(results: Results, ours: str) -> str:
    panels = ("jobs/s at 10", "jobs/s at 100")
    most = max(figures[panel] for figures in results.values() for panel in panels)
    height = 44 + 26 * len(results)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 {height}" role="img" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#1f2933">',
        "<title>No-op jobs a second, with one worker process</title>",
        f'<rect width="800" height="{height}" fill="white"/>',
    ]
    for row, name in enumerate(results):
        parts.append(f'<text x="140" y="{52 + 26 * row}" text-anchor="end">{name}</text>')
    for column, panel in enumerate(panels):
        left = 150 + 325 * column
        parts.append(f'<text x="{left}" y="22" font-weight="600">{panel}</text>')
        for row, (name, figures) in enumerate(results.items()):
            top, width = 38 + 26 * row, round(255 * figures[panel] / most, 1)
            colour = "#2563eb" if name == ours else "#a8b1bd"
            parts.append(f'<rect x="{left}" y="{top}" width="{width}" height="18" fill="{colour}"/>')
            parts.append(f'<text x="{left + width + 6:.0f}" y="{top + 14}">{number(figures[panel])}</text>')
    return "\n".join([*parts, "</svg>\n"])
