"""Read the questions of `medrl predict`, which have no answers."""

from data_builders.images.store import ImageStore
from data_builders.prompt_columns import OPTION_CELLS, prompt_rows, row_images
from data_builders.qa.examples import load_images
from data_builders.qa.layouts import context_of, without_none
from data_builders.qa.options import question_and_options
from data_builders.unlabelled import Request, Unlabelled
from envs.qa.case import ANY_ANSWER, ImageQuestion, Question


def read(request: Request, image_store: ImageStore) -> list[Unlabelled]:
    reader, asked = request.reader.keeping(["none"]), []
    rows = prompt_rows(reader, request.path, ["question"], ["id", "context", *OPTION_CELLS, "kind", "image"])
    for number, row in enumerate(map(without_none, rows), 1):
        with row.parsing():
            question, options = question_and_options(row)
            kind = row.text("kind").casefold() or ("choice" if options else "text")
            fields = {"question": question, "context": context_of(row), "options": options, "kind": kind}
            fields |= {"id": row.place, "patient": row.place, "ground_truth": ANY_ANSWER.get(kind, "none")}
            asked.append((row, row.text("id") or f"row-{number}", fields, row_images(row, reader)))
    named = [(row.place, images) for row, _, _, images in asked]
    picture, found = load_images(named, request.path, image_store, request.image_dirs), []
    for row, name, fields, images in asked:
        with image_store.row(row.place), row.parsing():
            pictures = [picture(each, row.place) for each in images]
            case = (ImageQuestion if images else Question).model_validate(fields | {"images": pictures})
            names = [each if isinstance(each, str) else None for each in images]
            found.append(Unlabelled(case, {"id": name, **({"images": names} if images else {})}))
    return found
