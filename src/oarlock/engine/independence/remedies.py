"""What a run has learned from its trials, and does about the cut."""

from dataclasses import dataclass, field

from oarlock.data.loader import MicroBatch
from oarlock.engine.whole_batch.mean_notes import Sign
from oarlock.engine.whole_batch.merge_rules import Rule


@dataclass
class Remedies:
    """What training, or validation, does about the cut, beyond what the objective holds.

    Attributes:
        collates_whole: Whether a trial has had the batch collated whole.
        gathers_outputs: Whether the task is called on the whole batch.
        known_signs: The means, and what else needs a trial, that a trial has seen.
        merge_rules: The rules that fit each changed tensor, on any rank.
        unchecked_padding: The shapes that all micro-batches have had so far, if no trial has yet
            been able to show that the model cannot see its padding. Otherwise None.
    """

    collates_whole: bool = False
    gathers_outputs: bool = False
    known_signs: set[Sign] = field(default_factory=set)
    merge_rules: dict[str, list[Rule]] = field(default_factory=dict)
    unchecked_padding: set[str] | None = None

    def apply(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Returns the micro-batches as the objective is to get them."""
        if not self.gathers_outputs:
            return micro_batches
        return [micro._replace(splits_groups=True) for micro in micro_batches]
