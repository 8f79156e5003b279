"""The installed `kernite` command, and the cuDNN that it carries."""

import ctypes
import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import kernite
import numpy
import pytest
from kernite import _cudnn

COMMAND = Path(sysconfig.get_path("scripts"), "kernite")


def run(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, **options)


def test_it_trains_and_reports_faults(tmp_path):
    done = run(COMMAND, "train", "--epochs", "1", "--device", "cpu", "--out", "é", cwd=tmp_path)
    assert done.returncode == 0 and (tmp_path / "é/report.html").exists(), done.stderr
    assert run(COMMAND, "train", "--device", "tpu").returncode == 1
    assert "cudnn" in run(COMMAND, "--help").stdout


def test_ctrl_c_saves_a_run(tmp_path):
    words = [COMMAND, "train", "--epochs", "1000", "--device", "cpu", "--out", tmp_path]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert "the run is saved" in child.communicate(timeout=60)[1]


def test_exec_gives_a_command_the_library_under_its_soname():
    program = """if True:
        import ctypes, sys
        print(ctypes.CDLL(None).cudnnGetVersion(), ctypes.CDLL("libcudnn.so.9").cudnnGetVersion(), *sys.argv[1:])
        sys.exit(7)"""
    version = ctypes.CDLL(_cudnn.OURS).cudnnGetVersion()
    done = run(COMMAND, "exec", "--", sys.executable, "-c", program, "--help", "--", "x")
    assert (done.returncode, done.stdout, done.stderr) == (7, f"{version} {version} --help -- x\n", "")
    assert [run(COMMAND, "exec", *words).returncode for words in (["--", "no-such-program"], [], ["true"])] == [
        127,
        1,
        0,
    ]
    assert _cudnn.preloading({"LD_PRELOAD": "other.so"})["LD_PRELOAD"].endswith("libcudnn.so.9:other.so")


class Environment:
    """A virtual environment with a stand-in for NVIDIA's library, which is a link into a cache, as uv leaves it."""

    def __init__(self, root, link):
        venv.create(root / "an environment", symlinks=True)
        self.root, self.cached = root, root / "cached"
        self.library = next(root.glob("*/lib/*/site-packages")) / "nvidia/cudnn/lib/libcudnn.so.9"
        self.library.parent.mkdir(parents=True)
        self.cached.write_bytes(b"NVIDIA's")
        link(self.cached, self.library)

    def cudnn(self, action, status=0):
        packages = os.pathsep.join(str(Path(package.__file__).parents[1]) for package in (kernite, numpy))
        words = [self.root / "an environment/bin/python", "-m", "kernite", "cudnn", action]
        done = run(*words, env=os.environ | {"PYTHONPATH": packages})
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    def files(self):
        def state(path):
            return os.readlink(path) if path.is_symlink() else (path.read_bytes(), path.stat().st_mtime_ns)

        return {path: (path.lstat().st_mode, state(path)) for path in self.root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_install_repeats_and_uninstall_leaves_no_trace(tmp_path, link):
    place = Environment(tmp_path, link)
    before = place.files()
    assert "Not installed" in place.cudnn("status") and "not changed" in place.cudnn("uninstall")
    said = place.cudnn("install")
    installed = place.files()
    changed = [path for path in installed if installed[path] != before.get(path)]
    assert len(changed) == 2 and all(str(path) in said for path in changed)
    assert place.library.read_bytes() == _cudnn.OURS.read_bytes() and place.cached.read_bytes() == b"NVIDIA's"
    assert "not changed" in place.cudnn("install") and "Installed" in place.cudnn("status")
    assert place.files() == installed
    place.cudnn("uninstall")
    assert place.files() == before


def test_upgrades_of_either_side_never_lose_nvidias_library(tmp_path):
    place = Environment(tmp_path, os.link)

    def reinstall(contents):
        place.library.unlink()
        place.library.write_bytes(contents)

    place.cudnn("install")
    reinstall(b"NVIDIA's next")
    place.library.with_suffix(".9.kernite-unfinished").write_bytes(b"half")
    assert "interrupted" in place.cudnn("install")
    reinstall(b"an earlier Kernite, which reads KERNITE_DEVICE")
    assert "another build" in place.cudnn("status") and "another build" in place.cudnn("install")
    place.cudnn("uninstall")
    assert place.library.read_bytes() == b"NVIDIA's next"

    place.cudnn("install")
    reinstall(b"NVIDIA's last")
    assert "Removed" in place.cudnn("uninstall")
    assert [path.read_bytes() for path in place.library.parent.iterdir()] == [b"NVIDIA's last"]

    place.cudnn("install")
    place.library.with_suffix(".9.before-kernite").unlink()
    assert "--force-reinstall" in place.cudnn("uninstall", status=1)
    place.library.unlink()
    assert "kernite exec" in place.cudnn("install", status=1)
