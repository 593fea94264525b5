"""Write the graph as it is rewritten for one provider, for use outside Python."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a file from `export` or `convert`")
    parser.add_argument("-o", "--output", required=True)
    parser.add_argument("--provider", required=True, help="cpu, cuda or tensorrt")


def run(args: argparse.Namespace) -> int:
    from unpool.files import quoted
    from unpool.optimization import optimize

    options = optimize(args.model, args.output, provider=args.provider)
    print(f"wrote {quoted(args.output)}")
    for name, value in options.items():
        print(f"run it with the provider option {name}={value}")
    return 0
