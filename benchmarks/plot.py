"""Time against size, for each backend."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from .collectives import SIZES
from .measuring import Row, show_size


def draw(by_launcher: Mapping[str, Sequence[Row]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 * len(by_launcher), 3.2), layout="constrained")
    panels = figure.subplots(1, len(by_launcher), sharey=True, squeeze=False)[0]
    for panel, (launcher, rows) in zip(panels, by_launcher.items(), strict=True):
        panel.loglog(SIZES, [row.theirs * 1e3 for row in rows], "s--", color="grey", label="the backend's own")
        panel.loglog(SIZES, [row.ours * 1e3 for row in rows], "o-", label="rankgroup")
        panel.set_title(launcher)
        panel.set_xticks(SIZES, map(show_size, SIZES), rotation=45, ha="right")
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("all_reduce_ on 2 ranks, ms")
    panels[0].legend()
    figure.savefig(file, dpi=80)
