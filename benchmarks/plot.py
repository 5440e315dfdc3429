"""Time against size, for each backend, above the limits of shared memory."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from .collectives import COPY, OWN, ROUND_TRIP, SIZES
from .measuring import Row, show_size


def draw(by_launcher: Mapping[str, Sequence[Row]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 * len(by_launcher), 3.6), layout="constrained")
    panels = figure.subplots(1, len(by_launcher), sharey=True, squeeze=False)[0]
    for panel, (launcher, rows) in zip(panels, by_launcher.items(), strict=True):
        own, copies = ([row for row in rows if row.beside == rival] for rival in (OWN, COPY))
        (round_trip,) = (row.theirs for row in rows if row.beside == ROUND_TRIP)
        panel.loglog(SIZES, [row.theirs * 1e3 for row in own], "s--", color="grey", label=OWN)
        panel.loglog(SIZES, [row.ours * 1e3 for row in own], "o-", label="rankgroup")
        panel.loglog(SIZES, [row.theirs * 1e3 for row in copies], ":", color="green", label=COPY)
        panel.axhline(round_trip * 1e3, linestyle="-.", linewidth=1, color="green", label=ROUND_TRIP)
        panel.set_title(launcher)
        panel.set_xticks(SIZES, map(show_size, SIZES), rotation=45, ha="right")
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("all_reduce_ on 2 ranks, ms")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(file, dpi=80)
