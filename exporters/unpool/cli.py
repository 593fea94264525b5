"""The `unpool` command."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

from unpool import commands
from unpool.errors import UnpoolError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="unpool", description=sys.modules["unpool"].__doc__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{found.name}")
        subparser = subparsers.add_parser(
            found.name, help=command.__doc__, description=command.__doc__
        )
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
