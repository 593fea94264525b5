"""SegNet from PyTorch to a TensorRT engine that takes a range of image sizes."""

import torch

import unpool
from unpool.models import SegNet

torch.manual_seed(0)
model = SegNet(widths=(16, 32, 64), depths=(2, 2, 3)).eval()  # load your weights here
image = torch.rand(1, 3, 90, 120)

report = unpool.export(
    model,
    (image,),
    "segnet.onnx",
    input_names=["image"],
    output_names=["scores"],
    dynamic_shapes=({2: "height", 3: "width"},),
)
print(report)

result = unpool.verify(model, "segnet.onnx", (image,))
print(result)
if not result:
    raise SystemExit(1)

sizes = (1, 3, 32, 32), (1, 3, 360, 480), (1, 3, 720, 960)  # least, usual, most
unpool.build_engine("segnet.onnx", "segnet.engine", shapes={"image": sizes})
print('built segnet.engine; on a GPU, run it with unpool.Engine("segnet.engine").run({"image": x})')
