"""The `labkit` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from labkit import __version__
from labkit.cli.errors import CommandError

# Each module has `main(argv) -> int` and loads on use, so one command never needs another's packages.
_COMMANDS = {
    "start": ("labkit.cli.start", "put the lessons in a folder and open them in JupyterLab"),
    "doctor": ("labkit.cli.doctor", "launch a kernel, name the back end and explain what is missing"),
    "export": ("labkit.cli.export", "write solved notebooks and slides"),
    "bench": ("labkit.bench.command", "measure the ops beside their baselines"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    listing = "\n".join(f"  {name:8}{summary}" for name, (_, summary) in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="labkit",
        usage="labkit COMMAND [options]",
        description=f"Custom numba.cuda kernels under torch.vmap.\n\ncommands:\n{listing}",
        epilog="`labkit COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"labkit {__version__}")
    parser.add_argument("command", metavar="COMMAND", choices=_COMMANDS, help=argparse.SUPPRESS)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    try:
        return importlib.import_module(_COMMANDS[command][0]).main(arguments[1:])
    except CommandError as error:
        problem = str(error)
    except ModuleNotFoundError as error:
        problem = f"{error}. `labkit doctor` says what to install."
    except KeyboardInterrupt:
        return 130
    print(f"labkit {command}: {problem}", file=sys.stderr)
    return 1
