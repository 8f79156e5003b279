#!/usr/bin/env python3
"""Checks that the core's layers import only downwards, and that no sibling modules of any crate import in a circle.

A module counts with all that lies within it, and an item counts where it is defined, not where it is re-exported.
Comments and tests are left out.
"""

from __future__ import annotations

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
Module = tuple[str, ...]

# All that these modules of the core may import.
BASE = {"algorithm", "desc", "dtype", "error", "slots"}
ALLOWED = {"op": BASE, "backend": BASE | {"op"}}
# Siblings that count as one, since the public types name each other: a device has a stream, which is made on a device.
AS_ONE: dict[Module, str] = {("kernite", name): "device" for name in ["memory", "stream"]}


def code(file: Path) -> str:
    text = re.sub(r"""//[^\n]*|'\\?"'|"(?:\\.|[^"\\])*\"""", "", file.read_text(), flags=re.S)
    return re.split(r"^#\[cfg\(test\)\]\nmod \w+ \{", text, flags=re.M)[0]


def leaves(tree: str) -> list[str]:
    """`a::{b, c::{d, e}}` as `a::b`, `a::c::d` and `a::c::e`."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        paths = ",".join(group[1] + leaf.strip() for leaf in group[2].split(",") if leaf.strip())
        tree = tree[: group.start()] + paths + tree[group.end() :]
    return tree.split(",")


class Crate:
    def __init__(self, source: Path) -> None:
        self.code: dict[Module, str] = {}
        for file in source.rglob("*.rs"):
            *folders, stem = file.relative_to(source).with_suffix("").parts
            if not stem.endswith("tests"):
                self.code[(source.parent.name, *folders, *([] if stem in {"lib", "main", "mod"} else [stem]))] = code(
                    file
                )
        self.uses = {module: dict(self.used(text)) for module, text in self.code.items()}

    @staticmethod
    def used(text: str) -> Iterator[tuple[str, list[str]]]:
        """Each name that a `use` brings in, and its path."""
        for tree in re.findall(r"\buse ([\w:{},*\s]+);", text):
            for leaf in leaves(tree):
                path, _, alias = leaf.removesuffix("::self").partition(" as ")
                yield path if path.endswith("*") else alias or path.split("::")[-1], path.split("::")

    def home(self, module: Module, path: list[str]) -> Module:
        """The module that defines what `path` names, as seen from `module`."""
        if not path:
            return module
        first, *rest = path
        step = {"crate": module[:1], "super": module[:-1], "self": module}.get(first, (*module, first))
        if step in self.code:
            return self.home(step, rest)
        source = self.uses[module].get(first)
        return self.home(module, source + rest) if source and source[0] != first else module

    def imports(self) -> Iterator[tuple[Module, Module]]:
        for module, text in self.code.items():
            spelled_out = [path.split("::") for path in re.findall(r"\b(?:crate|super)(?:::\w+)+", text)]
            yield from ((module, self.home(module, path)) for path in [*self.uses[module].values(), *spelled_out])


def faults(crate: Crate) -> Iterator[str]:
    siblings: dict[Module, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for user, used in sorted(set(crate.imports())):
        depth = next((depth for depth, (one, other) in enumerate(zip(user, used, strict=False)) if one != other), None)
        if depth is None:
            continue
        parent = user[:depth]
        if parent == ("kernite",) and used[1] not in ALLOWED.get(user[1], {used[1]}):
            yield f"{'::'.join(user)} imports {'::'.join(used)}, which is above it"
        one, other = (AS_ONE.get(module[: depth + 1], module[depth]) for module in (user, used))
        siblings[parent][one] |= {other} - {one}
    for parent, graph in siblings.items():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            yield f"{'::'.join(parent)} has a circle of imports: {' -> '.join(reversed(error.args[1]))}"


def main() -> int:
    found = [fault for source in sorted(ROOT.glob("crates/*/src")) for fault in faults(Crate(source))]
    sys.stdout.writelines(f"{fault}\n" for fault in found)
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
