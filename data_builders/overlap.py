"""Find the cases that repeat a held-out case: its patient, its whole text, or one of its images."""

from collections.abc import Iterable, Iterator
from itertools import combinations

from data_builders.dataset import Dataset, Example
from data_builders.images.copies import near_identical
from data_builders.images.store import StoredImage
from data_builders.splits import SPLITS


def _images(example: Example) -> list[StoredImage]:
    return [each for each in getattr(example.case, "images", ()) if isinstance(each, StoredImage)]


def _name(example: Example) -> str:
    return example.info.get("image_path", example.case.id)


class Overlap:
    """An index of val and test, in which the cases of an earlier split are looked up."""

    def __init__(self, dataset: Dataset, placed: Iterable[tuple[Example, str]]) -> None:
        """Take the examples with their splits."""
        self._texts_recur = dataset.texts_recur
        self._held_out: dict[str, dict[int, str]] = {"test": {}, "val": {}}
        self.found: list[dict[str, str]] = []
        self.similar_images: dict[str, list[tuple[str, str]]] = {}
        """For each pair of splits, the names of the near-identical images: the second's, then the first's."""
        shown: dict[str, dict[bytes, str]] = {split: {} for split in SPLITS}
        for example, split in placed:
            for key in self._keys(example) if split != "train" else ():
                self._held_out[split].setdefault(hash(key), _name(example))
            for image in (each for each in _images(example) if each.hashes):
                shown[split].setdefault(image.hashes, _name(example))
        for one, later in combinations(filter(shown.get, SPLITS), 2):
            for hashes, name in near_identical(shown[one], shown[later]):
                self._held_out[later].setdefault(hash(("image", hashes)), name)
                self.similar_images.setdefault(f"{one} and {later}", []).append((name, shown[one][hashes]))

    def note(self, example: Example, split: str) -> bool:
        """Return whether a case repeats one of a later split, and add it to `found` if so."""
        for key in self._keys(example):
            for later in SPLITS[: SPLITS.index(split) : -1]:
                if name := self._held_out[later].get(hash(key)):
                    self.found.append({"split": split, "case": _name(example), "shares": key[0], "with": name})
                    return True
        return False

    def _keys(self, example: Example) -> Iterator[tuple[str, object]]:
        """Yield what a copy of the case would have too, each after its kind."""
        for image in _images(example):
            yield from (("image", each) for each in (image.digest, image.hashes, image.original) if each)
        if not self._texts_recur:
            yield from (("text", each) for each in (example.plain_text, example.twins) if each)
        yield "patient", (example.columns.get("data_source"), example.case.patient)
