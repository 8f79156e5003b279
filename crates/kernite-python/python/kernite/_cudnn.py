"""Putting the wheel's libcudnn.so.9 in place of NVIDIA's, for one command or for a whole environment.

A file is only ever replaced by renaming a complete one over it. So a program finds one library or the other at any
moment, and a file that is a link into an installer's cache is never written through.
"""

import fcntl
import filecmp
import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path

NAME = "libcudnn.so.9"
OURS = Path(__file__).absolute().with_name("lib") / NAME
# Every release of the library reads this variable, and NVIDIA's has no reason to name it.
MARK = b"KERNITE_DEVICE"


class Refusal(Exception):
    """Nothing was changed, for the reason given."""


def our_library() -> Path:
    if not OURS.is_file():
        raise Refusal(f"{OURS} is missing; install Kernite's wheel again")
    return OURS


def preloading(environment: Mapping[str, str]) -> dict[str, str]:
    """A copy of `environment` in which programs get Kernite's library, whether they link it or open it by name."""
    library = our_library()
    if set(str(library)) & set(":;"):
        raise Refusal(f"the loader cannot take a path with a colon or a semicolon: {library}")
    # The list of preloads is split at spaces too, but a bare name is looked for on the search path.
    first = {"LD_PRELOAD": NAME if " " in str(library) else str(library), "LD_LIBRARY_PATH": str(library.parent)}
    lists = {name: ":".join(filter(None, [value, environment.get(name)])) for name, value in first.items()}
    return {**environment, **lists}


def package_folders() -> list[str]:
    """A virtual environment's own alone, since others may share what lies outside it."""
    if sys.prefix != sys.base_prefix:
        return [sysconfig.get_path("platlib"), sysconfig.get_path("purelib")]
    return [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()


class Place:
    """The folder where pip put NVIDIA's library."""

    def __init__(self, folder: Path) -> None:
        self.library = folder / NAME
        self.original = folder / f"{NAME}.before-kernite"
        self.unfinished = folder / f"{NAME}.kernite-unfinished"

    def has_kernite(self) -> bool:
        return self.library.exists() and MARK in self.library.read_bytes()

    def is_current(self) -> bool:
        return filecmp.cmp(our_library(), self.library, shallow=False)

    def put(self, source: Path, target: Path, *, follow_links: bool) -> None:
        try:
            shutil.copy2(source, self.unfinished, follow_symlinks=follow_links)
            with self.unfinished.open("rb") as copy:
                os.fsync(copy.fileno())
            self.unfinished.replace(target)
        finally:
            self.unfinished.unlink(missing_ok=True)

    def tidy(self) -> Iterator[str]:
        if os.path.lexists(self.unfinished):
            self.unfinished.unlink()
            yield f"Removed {self.unfinished}, which an interrupted run had left."

    def install(self) -> Iterator[str]:
        ours = our_library()
        if not self.library.exists():
            raise Refusal(f"{self.library} is missing, so there is nothing to replace")
        yield from self.tidy()
        if not self.has_kernite():
            stale = ", in place of the copy from an earlier install" if os.path.lexists(self.original) else ""
            self.put(self.library, self.original, follow_links=False)
            yield f"Kept NVIDIA's library as {self.original}{stale}."
            self.put(ours, self.library, follow_links=True)
            yield f"Replaced {self.library} with Kernite's. `kernite cudnn uninstall` undoes this."
        elif self.is_current():
            yield f"{self.library} is Kernite's already, and was not changed."
        else:
            self.put(ours, self.library, follow_links=True)
            yield f"Replaced {self.library}, which was another build of Kernite's, with this one."

    def uninstall(self) -> Iterator[str]:
        is_kept = os.path.lexists(self.original)
        if self.has_kernite() and not is_kept:
            raise Refusal(f"{self.original} is missing; reinstall NVIDIA's cuDNN wheel with pip's --force-reinstall")
        yield from self.tidy()
        if self.has_kernite():
            self.original.replace(self.library)
            yield f"Moved NVIDIA's library from {self.original} back to {self.library}."
        elif is_kept:
            self.original.unlink()
            yield f"Removed {self.original}, since NVIDIA's wheel was reinstalled or removed after it was kept."
        else:
            yield f"{self.library} is not Kernite's, and was not changed."

    def status(self) -> Iterator[str]:
        if not self.has_kernite():
            state = "NVIDIA's" if self.library.exists() else "missing"
            yield f"Not installed: {self.library} is {state}."
            return
        yield f"Installed: {self.library} is Kernite's."
        if not self.is_current():
            yield "It is from another build of Kernite. `kernite cudnn install` brings it up to date."
        where = "is kept as" if os.path.lexists(self.original) else "is missing from"
        yield f"NVIDIA's library {where} {self.original}."


def carry_out(action: str) -> Iterator[str]:
    """Does `install`, `uninstall` or `status`, and gives a line for each change as it is made."""
    folders = (Path(packages, "nvidia/cudnn/lib") for packages in package_folders())
    folder = next((folder for folder in folders if any(folder.glob(f"{NAME}*"))), None)
    if folder is None:
        absence = f"pip has put no nvidia/cudnn/lib/{NAME} in {sys.prefix}"
        if action == "install":
            raise Refusal(f"{absence}; install PyTorch or JAX for CUDA first, or use `kernite exec`")
        yield f"Not installed: {absence}."
        return
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield from getattr(Place(folder), action)()
    finally:
        os.close(lock)
