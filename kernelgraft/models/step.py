"""The rows of a table for what spans the layers."""

from ..patching.table import Rule
from ..step.decoder import DecoderSwap
from ..swaps.attention.documents import DocumentAttentionSwap, PaddedAttentionSwap


def step_rules(decoder: str, attention: str, pads_attention: bool = False) -> tuple[Rule, ...]:
    """`pads_attention` is for an attention that picks or compresses its keys, and so needs its rows back."""
    return (
        Rule(decoder, DecoderSwap(known=True), optional=True),
        Rule(attention, PaddedAttentionSwap() if pads_attention else DocumentAttentionSwap(), optional=True),
    )
