"""What people expect of vmap and do not get: per-sample functions, ragged batches and bounded memory."""

from labkit.batching.blocks import map_blocks
from labkit.batching.chunked import chunked_vmap
from labkit.batching.conversions import (
    batch_index_from,
    from_jagged,
    lengths_from,
    offsets_from,
    offsets_from_lengths,
    to_jagged,
)
from labkit.batching.ragged import ragged_vmap
from labkit.batching.switch import switch

__all__ = [
    "batch_index_from",
    "chunked_vmap",
    "from_jagged",
    "lengths_from",
    "map_blocks",
    "offsets_from",
    "offsets_from_lengths",
    "ragged_vmap",
    "switch",
    "to_jagged",
]
