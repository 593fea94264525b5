"""Small ONNX models, from text and from PyTorch's quick TorchScript exporter."""

import io
import warnings

import onnx
import onnx.parser
import torch

from unpool.io import model_files


def proto(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.unpool": 1]>'
    return onnx.parser.parse_model(header + text)


def parse(text, opset=18):
    return model_files.load(proto(text, opset))


def traced(module, *inputs, opset=17, **keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = ["x", "z"][: len(inputs)]
        buffer = io.BytesIO()
        torch.onnx.export(
            module, inputs, buffer, dynamo=False, opset_version=opset, input_names=names, **keywords
        )
    return model_files.load(buffer.getvalue())
