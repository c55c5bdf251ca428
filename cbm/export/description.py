"""What a program needs to know to use an exported graph, as `export.json` holds it."""

from collections.abc import Iterator

from pydantic import Field

from cbmtune.cbm.saved.card import Card
from cbmtune.cbm.saved.network import view_slots
from cbmtune.datasets.images.preparation import PATCH_CANVAS, PATCH_SIDE
from cbmtune.datasets.images.steps import Preparation
from cbmtune.datasets.schema import Concept, Frozen


class Agreement(Frozen):
    """The largest difference between a probability of the graph and that of `predict`."""

    inputs: str
    difference: float


class Export(Frozen):
    format: int = 1
    inputs: dict[str, str]
    outputs: dict[str, str]
    classes: tuple[str, ...]
    threshold: float | None
    """The last class is the label from this probability up. If None, the likeliest one is."""
    calibrated: bool
    concepts: tuple[Concept, ...]
    columns: tuple[str, ...]
    variables: tuple[Concept, ...] = ()
    variable_columns: dict[str, tuple[float | None, float | None]] = Field(default_factory=dict)
    """The clinical variables' columns in order, each with its range in the training data."""
    views: tuple[str, ...] = ()
    """The names of the views in their order, if they have any."""
    most_views: int | None
    """The most that the graph takes, if it has a limit."""
    steps: list[str]
    """How a file becomes `pixels`, in words."""
    preparation: Preparation
    size: int
    zoom: float
    silhouette: bool
    agreement: Agreement


def describe(card: Card, agreement: Agreement) -> Export:
    config, schema, data = card.config, card.meaning, card.data
    size, columns = config.size, len(schema.columns)
    unused = "" if config.kind.has_concepts else " This model has no concepts, so ignore it."
    variables = dict(zip(schema.of_variables.columns, data.variable_ranges, strict=True))
    clinical = (
        f"float32 [{len(variables)}], by `variable_columns`: a number in its own unit, 1 for the "
        "second of two values and 0 for the first, or 1 in a category's column and 0 in its "
        "others. For a missing or unlisted value, give NaN in all its columns. The graph holds a "
        "number within its training range and refuses none, so check units yourself."
    )
    name, form = "pixels", f"uint8 [views, {size}, {size}, {3 + config.silhouette}]"
    if embedding := card.preparation.embedding:
        name, form = "embeddings", f"float32 [views, {embedding.width}]"
    names = "int64 [views]: each view's place in `views`, from 0. Leave out a view that is missing."
    return Export(
        inputs={
            name: f"{form}: one subject's "
            f"views in order. Training subjects had {data.fewest_views} to {data.most_views}.",
            "corrections": f"float32 [{columns}], by `columns`: NaN to use the prediction, else 0 "
            "or 1, or a continuous concept's value. Set all columns of a concept or none.",
            **({"variables": clinical} if variables else {}),
            **({"names": names} if config.fuses_by_name else {}),
        },
        outputs={
            "probabilities": f"float32 [{len(schema.classes)}], by `classes`.",
            "concepts": f"float32 [{columns}], by `columns`: a probability, or a continuous "
            f"concept's value.{unused}",
        },
        classes=schema.classes,
        threshold=card.decision.threshold,
        calibrated=bool(card.decision.calibration),
        concepts=schema.concepts,
        columns=schema.columns,
        variables=schema.variables,
        variable_columns=variables,
        views=schema.views,
        most_views=view_slots(card),
        steps=[] if embedding else list(_steps(card)),
        preparation=card.preparation,
        size=size,
        zoom=config.zoom,
        silhouette=config.silhouette,
        agreement=agreement,
    )


def _steps(card: Card) -> Iterator[str]:
    steps, size = card.preparation, card.config.size
    in_python = "Only cbmtune.datasets.images.preparation.load_subject repeats this exactly."
    marked = " that its mask marks" if steps.cut else ""
    yield (
        "Decode each file upright, as 8-bit grey or RGB. Lay any transparency over black. Of a "
        f"clip or volume, take up to {steps.frames} evenly spaced frames{marked}. Each is a view."
    )
    for kind, scale in steps.scales.items():
        ends = f"{scale[0]:g} to {scale[1]:g}" if scale else "its own window, or else its own range"
        yield f"For a file of the kind '{kind}', map {ends} onto 0 to 255. {in_python}"
    if steps.decoder == 1:
        yield f"Scale a frame of more than 8 bits by itself. {in_python}"
    if steps.crop:
        yield f"Crop to left, top, right, bottom = {', '.join(map(str, steps.crop))}."
    yield "If pixels are not square, stretch the coarser axis until they are."
    if steps.ultrasound:
        yield f"Inpaint marks, crop to the scan, and equalise its contrast. {in_python}"
    if steps.cut:
        yield (
            "Cut a square about the centre of the mask's bounding box, "
            f"{1 + 2 * steps.mask_margin:g} times as long as that box's longer side. Move it, and "
            "if need be shorten it, to lie inside the image."
        )
    if steps.patches:
        yield (
            f"Resize to {PATCH_CANVAS} × {PATCH_CANVAS}, and cut {steps.patches} views of "
            f"{PATCH_SIDE} × {PATCH_SIDE} at pseudo-random places. {in_python}"
        )
    else:
        yield f"If the longer side exceeds {steps.size}, shrink it to that, keeping the shape."
    if steps.square != "stretch":
        how = "pad it with black" if steps.square == "pad" else "crop it"
        odd = "top or left" if steps.square == "pad" else "bottom or right"
        yield f"To make it square, {how} on both sides, with any odd pixel at the {odd}."
    side = size + 2 * round(size * (card.config.zoom - 1) / 2)
    centre = f" Keep the central {size} × {size}." if side > size else ""
    yield f"Resize to {side} × {side}, as RGB from 0 to 255.{centre}"
    if card.config.silhouette:
        yield (
            f"Prepare the mask likewise, but resize all of it to {size} × {size}. Add it as a "
            "fourth channel, which is 1 where it exceeds 127 and otherwise 0."
        )
    yield "Always resize as Pillow's bilinear filter does, with antialiasing. Do not normalise."
