"""The CPU kernels for older processors. The rest of the suite runs those that suit this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_RUN_THE_TABLE = """
import os, backends, cases, fused_cases, unpool.native
# A processor without AVX2 has only the baseline.
assert unpool.native.cpu_instructions() in (os.environ["UNPOOL_CPU"], "baseline")
for case in cases.CASES + fused_cases.FUSED_CASES:
    print(case.id)
    case.check(backends.run_native)
"""


@pytest.mark.parametrize("limit", ["baseline", "avx2"])
def test_the_table_passes_with_fewer_instructions(limit):
    result = subprocess.run(
        [sys.executable, "-c", _RUN_THE_TABLE],
        cwd=Path(__file__).parents[1] / "helpers",
        env={**os.environ, "UNPOOL_CPU": limit},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-200:] + result.stderr
