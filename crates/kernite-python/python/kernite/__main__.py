"""The `kernite` command. The subcommands that change or use this Python environment are here, and the rest in Rust."""

import argparse
import os
import signal
import sys

from . import _kernite


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="kernite")
    commands = top.add_subparsers(dest="subcommand")
    run = commands.add_parser(
        "exec",
        usage="kernite exec -- COMMAND [ARGUMENT ...]",
        description="Run a command with Kernite in place of cuDNN.",
    )
    run.add_argument("command", nargs=argparse.REMAINDER, help="such as: python train.py")
    swap = commands.add_parser("cudnn", description="Put Kernite in place of this environment's cuDNN, or take it out.")
    swap.add_argument("action", choices=["install", "uninstall", "status"])
    return top


def main() -> int:
    # Python's own handler would only run once the command had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    words = sys.argv[1:]
    if words[:1] not in (["exec"], ["cudnn"]):
        return 0 if _kernite.run_command(["kernite", *words]) else 1
    arguments = parser().parse_args(words)
    if sys.platform != "linux":
        sys.exit("error: Kernite stands in for cuDNN only on Linux")
    from . import _cudnn

    try:
        if arguments.subcommand == "cudnn":
            for line in _cudnn.carry_out(arguments.action):
                print(line)
            return 0
        command = arguments.command[arguments.command[:1] == ["--"] :]
        if not command or not command[0]:
            sys.exit("error: no command was given; try `kernite exec -- python train.py`")
        environment = _cudnn.preloading(os.environ)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        try:
            os.execvpe(command[0], command, environment)
        except OSError as fault:
            print(f"error: cannot run {command[0]}: {fault.strerror}", file=sys.stderr)
            return 127 if isinstance(fault, FileNotFoundError) else 126
    except (OSError, _cudnn.Refusal) as fault:
        sys.exit(f"error: {fault}")


if __name__ == "__main__":
    sys.exit(main())
