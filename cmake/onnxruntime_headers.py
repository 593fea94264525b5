"""Unpack conda-forge's ONNX Runtime package into the given folder, for its C header."""

import asyncio
import os
import sys
from pathlib import Path

import rattler
from rattler.package_streaming import download_and_extract

PACKAGE = "onnxruntime-cpp"


async def unpack(folder: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [f"{PACKAGE} ==1.24.2 *cpu"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    record = next(record for record in records if record.name.normalized == PACKAGE)
    await download_and_extract(rattler.Client(), record.url, folder, record.sha256)


if __name__ == "__main__":
    asyncio.run(unpack(Path(sys.argv[1])))
    os._exit(0)  # rattler's threads can abort the process while the interpreter shuts down
