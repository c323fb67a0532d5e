"""Turn the questions that were read into cases, each with its split, prompt and SFT dialogue."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from data_builders.dataset import Dataset, Example, dialogue_of
from data_builders.images.files import find_image
from data_builders.images.pixels import BadImage
from data_builders.images.store import ImageStore, StoredImage
from data_builders.links import joined_by_images
from data_builders.qa.files import QuestionFile, split_in_name
from data_builders.qa.layouts import OWN_TABLE, Entry, Layout
from data_builders.reader import Row
from data_builders.splits import Shares, assign, held_out
from envs.core import Message
from envs.core.episode import derive_seed
from envs.qa import replies
from envs.qa.case import ImageQuestion, Question
from envs.qa.options import shuffled
from envs.qa.wording import Wording


@dataclass
class _PlacedCase:
    place: str
    patient: str
    split: str | None
    case: Question
    explanation: str
    names_patient: bool
    images: Sequence[StoredImage]


def example_of(case: Question, wording: Wording, split: str | None, explanation: str = "", source: str = "") -> Example:
    # An explanation may name the options by their letters.
    taught = case if explanation else shuffled(case, random.Random(derive_seed(case.id)))
    dialogue = dialogue_of([Message("user", wording.question(taught))], replies.write(taught.ground_truth, explanation))
    text = "" if isinstance(case, ImageQuestion) else " ".join([case.context, case.question, *sorted(case.options)])
    columns = {"data_source": source} if source else {}
    return Example(case, [Message("user", wording.question(case))], [dialogue], split, columns, text=text)


def build(
    files: Sequence[QuestionFile],
    image_store: ImageStore,
    image_dirs: Sequence[Path],
    wording: Wording,
    shares: Shares,
    split: str | None,
) -> Dataset:
    """Build the files' questions. With `split`, all go there."""
    by_layout: dict[Layout, list[_PlacedCase]] = defaultdict(list)
    for file in files:
        # Files of one folder may each count their ids from 1.
        prefix = f"{file.path.stem}-" if len(files) > 1 else ""
        by_layout[file.layout] += _cases(file, prefix, image_store, image_dirs)
    inputs = [path for file in files for path in (file.path, *file.also_read)]
    names, credits = ("+".join(each.name for each in by_layout), " ".join(each.credit for each in by_layout))
    data = Dataset(names, "qa", credits, inputs)
    if image_store.skipped or any(entry.images for file in files for _, entry in file.entries):
        data.image_store = image_store
    for layout, cases in by_layout.items():
        _join_patients(cases, data.notes)
        if len(files) == 1 and not split and not any(each.split for each in cases):
            data.notes += _notes_on_test_cases(files[0])
        for each, own in zip(cases, [split] * len(cases) if split else _splits(cases, layout, shares), strict=True):
            each.split = own
            data.examples.append(example_of(each.case, wording, own, each.explanation, layout.name))
            data.counts[f"questions of the kind {each.case.kind}"] += 1
        if layout.name == "slake":
            data.notes.append("SLAKE has English and Chinese questions. Published scores use --where q_lang=en.")
    return data


def load_images(
    rows: Sequence[tuple[str, Sequence[str | bytes]]], file: Path, image_store: ImageStore, image_dirs: Sequence[Path]
) -> Callable[[str | bytes, str], StoredImage]:
    """Load the images that each place in a file names or embeds. Return a function from one, and its place, to it."""
    folders = [*image_dirs, *(file.parent / inner for inner in ("", "imgs", "VQA_RAD Image Folder"))]
    places = {name: place for place, images in reversed(rows) for name in images}
    names = dict.fromkeys(name for _, images in rows for name in images if isinstance(name, str))
    paths = {name: find_image(name, folders) for name in names}
    image_store.load({path: places[name] for name, path in paths.items()})

    @cache
    def embedded(image: bytes) -> StoredImage:
        try:
            return image_store.add_embedded(image)
        except BadImage as error:
            raise ValueError(f"its image {error}") from error

    return lambda image, place: (
        embedded(image) if isinstance(image, bytes) else image_store.picture(paths[image], place)
    )


def _cases(
    file: QuestionFile, prefix: str, image_store: ImageStore, image_dirs: Sequence[Path]
) -> Iterator[_PlacedCase]:
    named = [(place, entry.images) for place, entry in file.entries]
    picture = load_images(named, file.path, image_store, image_dirs)
    for number, (place, entry) in enumerate(file.entries, 1):
        with image_store.row(place), Row(place, {}).parsing():
            if not entry.answer:
                raise ValueError("it has no answer")
            images = [picture(each, place) for each in entry.images]
            # Questions about the same images or the same vignette stay in one split.
            about = sorted(image.digest for image in images) or [_subject(entry)]
            split = file.split or entry.split
            patient = entry.patient or f"{derive_seed(*about, *[split] * (not images)):014x}"
            fields = {"question": entry.question, "kind": entry.kind, "options": entry.options, **entry.more}
            fields |= {"id": prefix + (entry.id or f"row-{number}"), "patient": patient, "group": entry.group or None}
            case_type = ImageQuestion if images else Question
            case = case_type.model_validate(fields | {"ground_truth": entry.answer, "images": images})
            yield _PlacedCase(place, patient, split, case, entry.explanation, bool(entry.patient), images)


def _subject(entry: Entry) -> str:
    return entry.more.get("context") or " ".join([entry.question, *sorted(entry.options)])


def _join_patients(cases: Sequence[_PlacedCase], notes: list[str]) -> None:
    """Give one patient to the questions that their images link. A DICOM header names a patient as a column does."""
    joined = joined_by_images(((each.patient, each.images) for each in cases), notes)
    for each in (each for each in cases if each.patient in joined):
        each.patient = joined[each.patient]
        each.case = each.case.model_copy(update={"patient": each.patient})
        each.names_patient |= any(image.header_ids for image in each.images)


def _splits(cases: Sequence[_PlacedCase], layout: Layout, shares: Shares) -> list[str]:
    """Keep the val and test that the source gives. One that it lacks is drawn from the rest, by patient."""
    given = {each.split for each in cases}
    # Questions about one image may be in several splits, which the writer mends. A named patient in two is refused.
    trained = {each.patient for each in cases if each.split == "train" and not each.names_patient}
    binding = [each for each in cases if each.patient not in trained and not layout.shares_images]
    fixed = {each.patient: each.split for each in binding if each.split in ("val", "test")}
    fixed |= held_out([each for each in binding if each.names_patient])
    rest = {each.patient for each in cases if each.split in (None, "train")}
    wanted = Shares(shares.val * ("val" not in given), shares.test * ("test" not in given), shares.seed)
    drawn = assign(rest, fixed, wanted)
    return [each.split if each.split in ("val", "test") else drawn[each.patient] for each in cases]


def _notes_on_test_cases(file: QuestionFile) -> list[str]:
    if file.layout is OWN_TABLE and split_in_name(file.path) not in ("val", "test"):
        return []
    return [
        f"{file.path.name} is divided into train, val and test at random, so scores will not compare with published "
        "ones. To keep a test set whole, add --split test. To keep the makers' splits, give the folder of their files."
    ]
