"""Print the path of a shared library or of the C header's folder, for use outside Python."""

import argparse

from unpool.native import libraries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=[*libraries.FILES, "include"])


def run(args: argparse.Namespace) -> int:
    if args.what == "include":
        print(libraries.path("kernels").parents[1] / "include")
    else:
        print(libraries.path(args.what))
    return 0
