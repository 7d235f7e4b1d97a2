"""Turns a table of the docs into a plot beside its page."""

import math
import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
type Panels = dict[str, dict[str, list[float]]]


def read_table(page: Path) -> list[list[str]]:
    """The header and rows of the first table that starts with "Weights"."""
    table = re.search(r"^\| Weights.*\n(\|.*\n)+", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert table
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in table[0].splitlines()
    )
    return [header, *rows]


def draw(page: Path, header: list[str], panels: Panels, label: str, peers: Panels) -> None:
    """One line for each shape in each panel, with a dashed one where `peers` has it."""
    tokens = [cell.split()[0] for cell in header]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    rows = math.ceil(len(panels) / 4)
    columns = math.ceil(len(panels) / rows)
    figure, axes = plt.subplots(rows, columns, figsize=(10, 2.5 * rows), sharey=True)
    colors: dict[str, str] = {}
    for spare in axes.flat[len(panels) :]:
        spare.remove()
    for axis, (title, lines) in zip(axes.flat, panels.items(), strict=False):
        axis.axhline(1, color="grey", linewidth=0.8)
        for shape, ratios in lines.items():
            color = colors.setdefault(shape, f"C{len(colors)}")
            axis.plot(tokens, ratios, marker="o", color=color, label=shape)
            if title in peers:
                axis.plot(tokens, peers[title][shape], "--", color=color, linewidth=0.8)
        axis.set_title(title)
    axes[0, 0].set_ylim(bottom=0)
    axes[0, 0].legend()
    figure.supxlabel("tokens")
    figure.supylabel(label)
    figure.tight_layout()
    figure.savefig(page.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
