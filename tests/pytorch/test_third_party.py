"""Models from other people's packages, with random weights: export, convert, verify and build."""

import pytest
import torch

import unpool
from exported import sample
from unpool.trt.readiness import status


def monai():
    with pytest.MonkeyPatch.context() as patch:
        for name in {"interface", "script"} - vars(torch.jit).keys():  # gone from PyTorch 2.16
            patch.setattr(torch.jit, name, lambda decorated: decorated, raising=False)
        return pytest.importorskip("monai.networks.nets")


def unet():
    if torch.__version__ < "2.13":
        pytest.skip("PyTorch 2.11's own exporter fails on this model; that of 2.13 does not")
    return pytest.importorskip("unet")


# Each with its input shape and the families that it uses.
MODELS = {
    "MONAI Quicknat": (
        lambda: monai().Quicknat(3, 1, num_filters=4, kernel_size=3),
        (1, 1, 32, 32),
        {"max_pool", "max_unpool"},
    ),
    "MONAI VoxelMorphUNet": (
        lambda: monai().VoxelMorphUNet(3, 2, 4, (4, 4, 4, 4), (4,)),
        (1, 2, 8, 8, 8),
        {"max_pool", "nearest_upsample"},
    ),
    "MONAI RegUNet": (
        lambda: monai().RegUNet(2, 1, 4, depth=2, extract_levels=(0, 2)),
        (1, 1, 16, 16),
        {"max_pool", "nearest_upsample"},
    ),
    "unet 1D": (
        lambda: unet().UNet(1, 2, 1, 3, 4, padding=1, padding_mode="reflect"),
        (1, 1, 64),
        {"max_pool", "reflection_pad"},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_export_convert_verify_and_build(tmp_path, name):
    make, shape, families = MODELS[name]
    torch.manual_seed(0)
    model, x = make().eval(), sample(shape)
    exported, stock, converted = (
        tmp_path / f"{n}.onnx" for n in ("exported", "stock", "converted")
    )
    torch.onnx.export(model, (x,), stock, verbose=False)
    reports = unpool.export(model, (x,), exported), unpool.convert(stock, converted)
    for path, report in zip((exported, converted), reports, strict=True):
        assert {entry.family for entry in report.replaced} == families and not report.left
        result = unpool.verify(model, path, (x,))
        assert result, str(result)
    if reason := status().cannot_build:
        pytest.skip(f"exported, converted and verified, but not built: {reason}")
    for path in exported, converted:
        unpool.build_engine(path, path.with_suffix(".engine"))
        assert path.with_suffix(".engine").stat().st_size > 0
