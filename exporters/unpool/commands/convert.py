"""Put our operators into an .onnx file, and change its precision if asked to."""

import argparse
import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from unpool.commands import precision_options
from unpool.errors import UnpoolError, printable
from unpool.passes.report import TARGETS, Report

if TYPE_CHECKING:
    import onnx_ir as ir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="IN", help="the .onnx file to read")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="OUT",
        help="the file to write, which may be IN; by default NAME.unpool.onnx or "
        "NAME.portable.onnx beside IN",
    )
    parser.add_argument(
        "--target",
        choices=TARGETS,
        default=TARGETS[0],
        help="portable writes only standard operators, which need nothing of unpool to run",
    )
    parser.add_argument(
        "--ops",
        nargs="+",
        metavar="FAMILY",
        help="the families to replace, such as max_pool or reflection_pad; by default all",
    )
    precision_options.add_arguments(parser)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="write nothing; list what would be replaced, and what TensorRT would still refuse",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    from unpool.io import model_files
    from unpool.io.atomic import check_writable
    from unpool.passes.convert import convert_model

    mark = "unpool" if args.target == TARGETS[0] else args.target
    output = args.output or args.source.parent / f"{args.source.stem}.{mark}.onnx"
    ops = args.ops and [name for names in args.ops for name in names.split(",")]
    precision = precision_options.keywords(args)
    model = model_files.load(args.source)
    if not args.dry_run:
        check_writable(output)
    report = convert_model(model, target=args.target, ops=ops, **precision)

    lines, details, passed = [str(report)], dict[str, object](), True
    if args.verify:  # before anything is written, since the output may be the original
        result = precision_options.verify(args, args.source, model)
        passed = bool(result) or result.original_at_fault
        lines.append(str(result))
        details["verification"] = result.to_dict()
    if args.dry_run:
        details["tensorrt"] = verdict = _tensorrt_verdict(model, report)
        lines += [*_replacements(report), verdict, "nothing was written"]
    elif passed:
        report.data_file = model_files.save(model, output)
        lines += _what_was_written(model, output, report.data_file)
    print(
        json.dumps(json.loads(report.to_json()) | details, indent=2)
        if args.json
        else "\n".join(lines)
    )
    if not passed:
        advice = precision_options.advice_on_mismatch(args)
        raise UnpoolError(f"the result differs from the original, so nothing was written; {advice}")
    return 0


def _replacements(report: Report) -> list[str]:
    return [printable(f"would replace '{name}' with {op}") for _, name, op in report.replaced]


def _tensorrt_verdict(model: "ir.Model", report: Report) -> str:
    from unpool.trt.build import parser_refusal

    try:
        return parser_refusal(model, "the result", report) or "TensorRT's parser takes the result"
    except UnpoolError as error:
        return f"TensorRT was not asked what it would refuse: {error}"


def _what_was_written(model: "ir.Model", output: Path, data_file: Path | None) -> list[str]:
    from unpool.native import DOMAIN

    name = shlex.quote(str(output))
    lines = [f"wrote {shlex.quote(str(path))}" for path in (output, data_file) if path]
    if DOMAIN in model.opset_imports:
        lines += [
            "It holds unpool's operators, which a plain ONNX Runtime or TensorRT does not know:",
            f"  in Python        unpool.session({str(output)!r})",
            f"  for TensorRT     unpool build {name}",
            "  in another host  load the library that `unpool path onnxruntime` prints",
        ]
    return list(map(printable, lines))
