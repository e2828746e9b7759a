"""Objects that a person has accepted stay as they saw them, whatever method or prior a later run has."""

from torchsal.batch.corrections import Corrections
from torchsal.batch.hint_files import Correction
from torchsal.batch.records import Record


class Acceptance:
    """Judges the earlier objects of a run's photos."""

    def __init__(self, corrections: Corrections) -> None:
        self.corrections = corrections
        self.lapsed: list[str] = []

    def applies_to(self, name: str) -> bool:
        """Say whether a photo was accepted."""
        return self.corrections.get(name).status == "accepted"

    def keeps(self, name: str, record: Record, is_same_photo: bool) -> bool:
        """Say whether an accepted photo's objects stay. If they do not, no one has seen the new ones."""
        hints = self.corrections.of(name)
        # Where the correction is newer than the objects, it was accepted with the ones that it will give.
        is_current = record.hints == (hints and hints.as_json())
        if not is_same_photo:
            self.lapsed.append(name)
        return is_same_photo and is_current

    def withdraw_lapsed(self) -> None:
        """Take the acceptance from the photos whose objects are made anew."""
        names, self.lapsed = self.lapsed, []
        if names:
            self.corrections.update(lambda: {name: Correction(self.corrections.of(name)) for name in names})
