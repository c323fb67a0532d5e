"""Read the questions of `medrl predict`, which have no answers."""

from data_builders.cells import image_names
from data_builders.images.files import find_image
from data_builders.images.store import ImageStore
from data_builders.qa.layouts import without_none
from data_builders.qa.options import question_and_options
from data_builders.unlabelled import Request, Unlabelled
from envs.qa.case import ANY_ANSWER, ImageQuestion, Question


def read(request: Request, image_store: ImageStore) -> list[Unlabelled]:
    optional = ["id", "context", "options", "choices", "kind", "image"]
    rows = list(map(without_none, request.reader.keeping(["none"]).rows(request.path, ["question"], optional)))
    names = {}
    for row in rows:
        with row.parsing():
            names[row.place] = image_names(row.get("image"))
    paths = {
        name: find_image(name, [*request.image_dirs, request.path.parent]) for own in names.values() for name in own
    }
    image_store.load({paths[name]: place for place, own in names.items() for name in own})
    found = []
    for number, row in enumerate(rows, 1):
        with image_store.row(row.place), row.parsing():
            question, options = question_and_options(row)
            kind = row.text("kind").casefold() or ("choice" if options else "text")
            images = [image_store.picture(paths[name], row.place) for name in names[row.place]]
            fields = {"question": question, "context": row.text("context"), "options": options, "kind": kind}
            rest = {"id": row.place, "patient": row.place, "ground_truth": ANY_ANSWER.get(kind, "none")}
            case = (ImageQuestion if images else Question).model_validate({**fields, **rest, "images": images})
            origin = {"id": row.text("id") or f"row-{number}", **({"images": names[row.place]} if images else {})}
            found.append(Unlabelled(case, origin))
    return found
