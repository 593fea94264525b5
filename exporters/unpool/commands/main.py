"""The `unpool` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from unpool.errors import UnpoolError

# In the order in which one uses them. Each is a module of this package.
_COMMANDS = ("doctor", "demo", "convert", "verify", "build", "optimize", "path", "bench")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default the program's own, and return its exit status."""
    parser = argparse.ArgumentParser(prog="unpool", description=sys.modules["unpool"].__doc__)
    version = next((each.version for each in metadata.distributions(name="unpool")), "from source")
    parser.add_argument("--version", action="version", version=f"unpool {version}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        command = import_module(f"unpool.commands.{name}")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    args = parser.parse_args(arguments)
    try:
        return args.run(args)
    except UnpoolError as error:
        print(f"unpool: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
