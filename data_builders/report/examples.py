"""Turn studies into a data set: choose views, assign splits, and write prompts and SFT replies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from data_builders.dataset import Dataset, Example, dialogue_of
from data_builders.images.store import ImageStore, StoredImage
from data_builders.links import joined_by_images
from data_builders.report.source import Source, Study, View
from data_builders.splits import Shares, SplitLeakCheck, draw_splits
from data_builders.spool import Spool
from envs.core.errors import UserError
from envs.report.case import ReportCase
from envs.report.replies import joined, remarks
from envs.report.wording import Wording
from rewards.reports import rules
from rewards.reports.reading import NO_FINDING, Reading


@dataclass(frozen=True)
class Choices:
    frontal_only: bool = False
    text_only: bool = False
    allow_missing_section: bool = False


def new_dataset(source: Source, image_store: ImageStore) -> Dataset:
    data = Dataset(source.name, "report", source.credit, source.files, image_store=image_store)
    data.sft_stores_case = data.texts_recur = True
    return data


def build(source: Source, image_store: ImageStore, wording: Wording, shares: Shares, choices: Choices) -> Dataset:
    data, kept = new_dataset(source, image_store), Spool[Study]()
    if choices.text_only:  # A stored image holds an open file, which cannot be spooled.
        data.examples = Spool()
    for study in source.studies:
        others = (view.kind for view in study.views if view.kind not in ("frontal", "lateral", ""))
        data.counts.update(f"left out: images of the view {kind!r}" for kind in others)
        study.views = [] if choices.text_only else shown_views(study.views, choices.frontal_only)
        lacks = [f"studies without {name}" for name in ("findings", "impression") if not getattr(study, name)]
        if study.problem:
            with image_store.row(study.place):
                raise UserError(f"{study.place}: {study.problem}.")
        elif len(lacks) > (choices.allow_missing_section or source.findings_only):
            data.counts[f"left out: {lacks[0] if len(lacks) == 1 else 'studies without either section'}"] += 1
        elif not study.views and not choices.text_only:
            data.counts[f"left out: studies without {'a frontal' if choices.frontal_only else 'an'} image"] += 1
        else:
            data.counts.update(f"kept: {lack}" for lack in lacks)
            kept.append(study)
    if not kept and data.counts:
        reasons = "; ".join(f"{count} {reason}" for reason, count in data.counts.items())
        raise UserError(f"No study is left ({reasons}). See --allow_missing_section and --text_only.")

    if source.findings_only and not choices.text_only:
        data.notes.append("This layout has no impressions, and so gives no SFT files.")
    if choices.frontal_only and (unstated := sum(not view.kind for study in kept for view in study.views)):
        data.notes.append(f"{unstated} studies name no view. Their first image is shown, and may be a lateral one.")
    splits, leak_check = draw_splits(kept, shares), SplitLeakCheck()
    image_store.load({view.path: study.place for study in kept for view in study.views})
    shown = ((study.patient, image_store.readable(view.path for view in study.views)) for study in kept)
    stated = {study.patient: study.split for study in kept if study.split and study.views}
    if not choices.text_only and (names := joined_by_images(shown, data.notes, stated)):
        apart, kept = kept, Spool()
        for study in apart:
            kept.append(replace(study, patient=names.get(study.patient, study.patient)))
        splits = draw_splits(kept, shares)
    for study in kept:
        with image_store.row(study.place):
            pictures = [image_store.picture(view.path, study.place) for view in study.views]
            for picture in pictures:
                leak_check.require(picture.digest, splits[study.patient], study.place)
            add(data, study, pictures, splits[study.patient], wording)
    return data


def shown_views(views: Sequence[View], frontal_only: bool) -> list[View]:
    """Return the first frontal and the first lateral image. Images of no stated view fill in for missing ones."""
    first = {view.kind: view for view in reversed(views)}
    unstated = [view for view in views if not view.kind]
    places = [first.get(kind) or (unstated.pop(0) if unstated else None) for kind in ("frontal", "lateral")]
    return [view for view in places[: 1 if frontal_only else 2] if view]


def add(data: Dataset, study: Study, pictures: Sequence[StoredImage], split: str, wording: Wording) -> None:
    reading = rules.read(joined(study.findings, study.impression))
    case = ReportCase(
        id=study.name,
        patient=study.patient,
        group="without a pathology" if NO_FINDING in reading.labels else "with a pathology",
        images=tuple(pictures),
        views=tuple(view.kind for view in study.views),
        indication=study.indication,
        findings=study.findings,
        impression=study.impression,
        thinking=study.thinking or _thinking(reading),
    )
    prompt, dialogues = wording.opening(case), []
    if pictures and study.findings and study.impression:
        dialogues = [dialogue_of(prompt, wording.demonstration(case))]
        data.counts["SFT replies whose thinking is written by rule"] += not study.thinking
    data.examples.append(Example(case, prompt, dialogues, split, text=case.ground_truth))
    data.counts.update(f"{view.kind or 'unstated'} views" for view in study.views)


def _thinking(reading: Reading) -> str:
    """Write an SFT reply's reasoning. It names what the report finds, or if that is nothing, what it denies."""
    stated = [(name, status) for name, status in reading.labels.items() if name != NO_FINDING]
    unlabelled = [(each.name, each.status) for each in reading.findings if each.status != "absent"]
    return remarks(
        [each for each in stated if each[1] != "absent"] or unlabelled or stated or [("abnormality", "absent")]
    )
