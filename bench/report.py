#!/usr/bin/env python3
"""Turns the JSON files of race.py, from one machine, into a Markdown table and an SVG chart."""

from __future__ import annotations

import argparse
import math
from html import escape
from pathlib import Path

import results
from results import Summary

COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999", "#f0e442", "#332288", "#000"]
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 720, 70, 50, 56, 14, 12


def axes(means: list[Summary]) -> tuple[list[str], list[str]]:
    """The families and the configs, in the order of the run."""
    return list(dict.fromkeys(mean.family for mean in means)), list(dict.fromkeys(mean.config for mean in means))


def table(means: list[Summary]) -> str:
    families, configs = axes(means)
    cells = {(m.family, m.config): f"**{m.speed:.2f}** ({m.worst:.2f}, {m.limit:.0%})" for m in means}
    rows = [["Layers", *configs], ["---"] * (1 + len(configs))]
    rows += [[family, *(cells.get((family, config), "") for config in configs)] for family in families]
    key = "Each cell is the mean speed beside the peer (the worst row's speed, the mean share of the roofline)."
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", key])


def chart(machine: str, means: list[Summary]) -> str:
    """Bars from the peer's speed to ours, on a logarithmic axis."""
    families, configs = axes(means)
    least = min(-1, math.floor(math.log2(min(mean.speed for mean in means))))
    most = max(1, math.ceil(math.log2(max(mean.speed for mean in means))))
    group = BAR * len(configs) + GAP
    bottom = TOP + group * len(families)

    def x(speed: float) -> float:
        return round(LEFT + (math.log2(speed) - least) / (most - least) * (WIDTH - LEFT - RIGHT), 1)

    def text(x: float, y: float, words: str, anchor: str = "start") -> str:
        return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(words)}</text>'

    def bar(x: float, y: float, width: float, config: str) -> str:
        colour = COLOURS[configs.index(config) % len(COLOURS)]
        return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{BAR - 2}" fill="{colour}"/>'

    parts = [text(LEFT, 18, f"Kernite's speed over the fastest peer's: {machine}")]
    for index, config in enumerate(configs):
        left = LEFT + index * min(100, (WIDTH - LEFT) // len(configs))
        parts += [bar(left, 30, BAR - 2, config), text(left + BAR + 2, 40, config)]
    for speed in (2.0**power for power in range(least, most + 1)):
        parts.append(f'<path d="M{x(speed)} {TOP - 4}V{bottom}" stroke="{"#222" if speed == 1 else "#ddd"}"/>')
        parts.append(text(x(speed), bottom + 16, f"{speed:g}x", "middle"))
    for index, family in enumerate(families):
        parts.append(text(LEFT - 8, TOP + index * group + (group - GAP) / 2 + 3, family, "end"))
    for mean in means:
        y = TOP + families.index(mean.family) * group + configs.index(mean.config) * BAR
        start, end = sorted([x(1), x(mean.speed)])
        parts += [bar(start, y, end - start, mean.config), text(end + 4, y + 10, f"{mean.speed:.2f}")]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 26}" font-family="sans-serif"'
    paper = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'{head} font-size="12">', paper, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="a row in a later file replaces the same one before it")
    parser.add_argument("--svg", type=Path, help="write the chart here")
    args = parser.parse_args()
    runs = [results.load(path) for path in args.results]
    machine, *others = dict.fromkeys(machine for machine, _ in runs)
    if others:
        parser.error(f"the files come from different machines: {machine} and {others[0]}")
    means = results.summarise(list({(row.config, row.name): row for _, rows in runs for row in rows}.values()))
    if not means:
        parser.error("the files hold no rows")
    print(table(means))
    if args.svg:
        args.svg.write_text(chart(machine, means), encoding="utf-8")


if __name__ == "__main__":
    main()
