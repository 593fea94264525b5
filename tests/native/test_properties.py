"""Random cases equal the reference. UNPOOL_EXAMPLES sets how many run on each device."""

import math
import os
from functools import partial

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import fused_cases
from backends import DEVICES, run_native
from random_cases import cases

SHARDS = 16
EXAMPLES = int(os.environ.get("UNPOOL_EXAMPLES", "800"))


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("device", DEVICES)
def test_random_cases_equal_the_reference(device, shard):
    @seed(shard)
    @settings(
        max_examples=math.ceil(EXAMPLES / SHARDS),
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(), st.booleans(), st.booleans())
    def check(case, misaligned, channels_last):
        where = {"misaligned": misaligned, "channels_last": channels_last and case.is_nchw}
        case.check(partial(run_native, device=device, **where))

    check()


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("device", DEVICES)
def test_random_fused_cases_equal_the_reference(device, shard):
    ops = ("FusedRemap", *fused_cases.OPS)  # It has the most options, so it comes twice.
    for number in range(100 + shard, 100 + EXAMPLES, SHARDS):
        case = fused_cases.random_case(ops[number // SHARDS % len(ops)], number)
        print(case)
        case.check(partial(run_native, device=device, misaligned=number % 5 == 0))
