"""The rows of a table for what spans the layers."""

from ..patching.table import Rule
from ..step.decoder import ActivationBudgetSwap, GraphsSwap, UnpadSwap
from ..step.scored import LabelsSwap
from ..swaps.attention.documents import DocumentAttentionSwap, PaddedAttentionSwap


def step_rules(decoder: str, attention: str, head: str, pads_attention: bool = False) -> tuple[Rule, ...]:
    """`pads_attention` is for an attention that picks or compresses its keys, and so needs its rows back."""
    return (
        Rule(decoder, UnpadSwap(known=True, pads_attention=pads_attention), optional=True),
        Rule(decoder, GraphsSwap(known=True), optional=True),
        Rule(decoder, ActivationBudgetSwap(known=True), optional=True),
        Rule(attention, PaddedAttentionSwap() if pads_attention else DocumentAttentionSwap(), optional=True),
        Rule(head, LabelsSwap(), optional=True),
    )
