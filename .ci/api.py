#!/usr/bin/env python3
"""Compares the current workspace's public Rust items with the listings in api/, or with --write replaces those.

It reads rustdoc's pages, since its JSON needs a nightly compiler. A broken link in the documentation fails too.
"""

from __future__ import annotations

import difflib
import html
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# Re-exported from `half`, whose members are not ours to promise.
FOREIGN = {"struct.f16.html", "struct.bf16.html"}
AUTO_TRAITS = re.compile(r" !?(Send|Sync) for ")


def plain(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>", "", markup, flags=re.S).replace("<div", " <div")
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).replace("ⓘ", "").split())
    return re.sub(r",$|,(?= })|, (?=\))|(?<=\() ", "", text)


def members(page: str) -> Iterator[str]:
    """An item's declaration, its methods and the traits that it implements."""
    yield from map(plain, re.findall(r'<pre class="rust item-decl">(.*?)</pre>', page, re.S))
    for name, section in re.findall(r'<h2 id="([\w-]+)" class="section-header">(.*?)(?=<h2 id=|\Z)', page, re.S):
        owner = ""
        for level, markup in re.findall(r'<h([34]) class="code-header">(.*?)</h\1>', section, re.S):
            text = plain(markup)
            owner = text if level == "3" else owner
            if name == "implementations" and level == "4":
                yield f"{owner}: {text}"
            elif level == "3" and "StructuralPartialEq" not in text:
                is_auto = name == "synthetic-implementations" and AUTO_TRAITS.search(text)
                yield from [text] if name == "trait-implementations" or is_auto else []


def listing(folder: Path) -> list[str]:
    lines = []
    for name in sorted(re.findall(r'<li><a href="([^"#]+\.html)"', (folder / "all.html").read_text())):
        lines.append("::".join([folder.name, *re.sub(r"\w+\.(\w+)\.html", r"\1", name).split("/")]) + "\n")
        declaration, *others = members((folder / name).read_text())
        lines += [f"  {line}\n" for line in [declaration, *([] if name in FOREIGN else sorted(others))]]
    return lines


def with_later_variants(lines: list[str], listed: list[str]) -> Iterator[str]:
    """An open enum keeps its listed line, and each later variant gets one of its own, so a listing only gains lines."""
    heads = [line.removesuffix(" }\n") for line in listed if line.startswith("  #[non_exhaustive]pub enum")]
    for line in lines:
        if head := next((head for head in heads if line.startswith(f"{head}, ")), None):
            yield f"{head} }}\n"
            yield from (f"  variant {name}\n" for name in line[len(head) + 2 : -3].split(", "))
        else:
            yield line


def published_libraries(packages: list[dict[str, Any]]) -> Iterator[str]:
    for package in packages:
        if package["publish"] is None and any(target["kind"] == ["lib"] for target in package["targets"]):
            yield package["name"]


def main() -> int:
    command = ["cargo", "doc", "--workspace", "--all-features", "--no-deps"]
    subprocess.run(command, check=True, env=os.environ | {"RUSTDOCFLAGS": "-D warnings"})
    metadata = json.loads(subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"]))
    changes: list[str] = []
    for crate in published_libraries(metadata["packages"]):
        file = ROOT / f"api/{crate}.txt"
        lines = listing(Path(metadata["target_directory"], "doc", crate.replace("-", "_")))
        lines = list(with_later_variants(lines, file.read_text().splitlines(keepends=True)))
        if "--write" in sys.argv:
            file.write_text("".join(lines))
        changes += difflib.unified_diff(file.read_text().splitlines(keepends=True), lines, file.name, "now")
    if changes:
        print(*changes, "The public API has changed. If that is meant, run .ci/api.py --write.", sep="")
    return bool(changes)


if __name__ == "__main__":
    sys.exit(main())
