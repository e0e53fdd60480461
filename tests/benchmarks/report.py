"""The results as Markdown tables and as a chart."""

import math
import statistics
from dataclasses import dataclass
from xml.sax.saxutils import escape

from rows import Row


@dataclass(frozen=True)
class Result:
    row: Row
    costs: list[float]  # shardkv's, Redis's, then any other's

    @property
    def ratio(self):
        return max(self.costs[1], 1e-3) / max(self.costs[0], 1e-3)


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def table_head(group, names):
    columns = [group, "unit", *names, "ratio"]
    return f"\n| {' | '.join(columns)} |\n|---|---|{'--:|' * (len(names) + 1)}"


def table_line(result):
    cells = [result.row.name, result.row.unit, *map(figure, result.costs), f"{result.ratio:.2f}"]
    return f"| {' | '.join(cells)} |"


def summary(results):
    ratios = [result.ratio for result in results if result.row.group == "families"]
    if not ratios:
        return ""
    return (
        f"\nOver {len(ratios)} workloads the geometric mean is"
        f" {statistics.geometric_mean(ratios):.2f}; {sum(ratio < 1 for ratio in ratios)} are under"
        f" 1, and {sum(ratio < 0.5 for ratio in ratios)} under 0.5."
    )


def chart(results, rival):
    """Bars on a logarithmic scale, left of the line where shardkv loses."""
    middle, per_doubling, line_height, top = 560, 60, 18, 50
    height = top + line_height * len(results) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="820" height="{height}"'
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="18" font-size="14">{escape(rival)}\'s cost over shardkv\'s</text>',
    ]
    for doublings in range(-3, 4):
        x = middle + doublings * per_doubling
        colour = "#ddd" if doublings else "#333"
        parts.append(f'<path d="M{x} {top - 6}V{height - 8}" stroke="{colour}"/>')
        parts.append(f'<text x="{x}" y="{top - 12}" text-anchor="middle">{2**doublings:g}x</text>')
    for number, result in enumerate(results):
        y = top + number * line_height
        width = max(min(math.log2(result.ratio), 3.3), -3.3) * per_doubling
        colour = "#2b7bba" if result.ratio >= 1 else "#d95f02"
        label_x = middle + max(width, 0) + 4
        parts.append(f'<text x="10" y="{y + 11}">{escape(result.row.name)}</text>')
        parts.append(f'<path d="M{middle} {y}h{width:.0f}v13H{middle}z" fill="{colour}"/>')
        parts.append(f'<text x="{label_x:.0f}" y="{y + 11}">{figure(result.ratio)}</text>')
    return "\n".join([*parts, "</svg>\n"])
