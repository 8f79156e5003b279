"""The JSON file that race.py writes and report.py reads."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

VERSION = 1


@dataclass
class Row:
    config: str
    name: str
    algorithm: str | None
    seconds: float
    default_seconds: float  # without Find
    peer_seconds: float
    roofline_seconds: float

    @property
    def speed(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def limit(self) -> float:
        return self.roofline_seconds / self.seconds


@dataclass
class Summary:
    """Geometric means over one family of layers in one config."""

    config: str
    family: str
    speed: float
    worst: float
    limit: float
    default_speed: float


def summarise(rows: list[Row]) -> list[Summary]:
    groups, mean = defaultdict(list), statistics.geometric_mean
    for row in rows:
        groups[row.config, row.name.split("/")[0]].append(row)
    return [
        Summary(
            *key,
            speed=mean(r.speed for r in group),
            worst=min(r.speed for r in group),
            limit=mean(r.limit for r in group),
            default_speed=mean(r.peer_seconds / r.default_seconds for r in group),
        )
        for key, group in groups.items()
    ]


def save(path: Path, machine: str, command: str, rows: list[Row], failed: list[str]) -> None:
    head = {"version": VERSION, "machine": machine, "command": command, "failed": failed}
    path.write_text(json.dumps({**head, "rows": [asdict(row) for row in rows]}, indent=1) + "\n", encoding="utf-8")


def load(path: Path) -> tuple[str, list[Row]]:
    """The machine, and the rows."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != VERSION:
            raise ValueError(f"its version is {stored['version']}; expected {VERSION}")
        if stored["failed"]:
            raise ValueError(f"these rows failed, so its means would mislead: {', '.join(stored['failed'])}")
        return stored["machine"], [Row(**row) for row in stored["rows"]]
    except (OSError, ValueError, KeyError, TypeError) as fault:
        raise SystemExit(f"cannot use {path} as a result of race.py: {fault!r}") from None
