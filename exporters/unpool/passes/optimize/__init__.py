"""Passes that make a model move fewer bytes on one back end. Each back end lists those it wants.

They rewrite the main graph. All keep the model's results, though `FuseStages` and
`ReshapeConvolutions` round at other places than the nodes that they replace.
"""

from unpool.passes.optimize.blocked import KeepBlockedLayout
from unpool.passes.optimize.compact import CompactIndices
from unpool.passes.optimize.compared import WidenComparedPools
from unpool.passes.optimize.convolutions import ReshapeConvolutions, ReshapeCpuConvolutions
from unpool.passes.optimize.dilated_depthwise import UndilateDepthwise
from unpool.passes.optimize.fuse_stages import FuseStages
from unpool.passes.optimize.layout import ChannelsLast
from unpool.passes.optimize.merge_passes import MergePasses
from unpool.passes.optimize.order import SortNodes
from unpool.passes.optimize.split_concat import SplitUpsampledConcat
from unpool.passes.optimize.standard_operators import UseFusedOperators
from unpool.passes.optimize.upsample_pad import FuseUpsampleAndPad

__all__ = [
    "ChannelsLast",
    "CompactIndices",
    "FuseStages",
    "FuseUpsampleAndPad",
    "KeepBlockedLayout",
    "MergePasses",
    "ReshapeConvolutions",
    "ReshapeCpuConvolutions",
    "SortNodes",
    "SplitUpsampledConcat",
    "UndilateDepthwise",
    "UseFusedOperators",
    "WidenComparedPools",
]
