"""The routes of the JSON API and of the page. docs/serve.md lists them."""

from pathlib import Path, PureWindowsPath

from pydantic import RootModel, StrictFloat, StrictStr
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from cbmtune.cbm.maps.drawing import is_two_sided
from cbmtune.cbm.saved.card import Card
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.datasets.images.frames import File
from cbmtune.tuning.serve.cases import Cases, NotFound, Upload
from cbmtune.tuning.serve.gallery import Listing, Query, place_of
from cbmtune.tuning.serve.guard import RequireToken

_MOST_FILES = 128
_MOST_JSON = 1 << 20
_EXAMPLES = {"set": '{"shape": "oval", "size": 12}', "inputs": '{"age": 54, "site": null}'}


class Changes(RootModel[dict[str, StrictStr | StrictFloat | None]]):
    """Names with their values. None takes a correction back, or marks an input as not known."""


def create_app(cases: Cases, title: str, token: str, upload_bytes: int) -> Starlette:
    """Only the page's own files, which hold no data, are served without the token."""
    api = _Api(cases, title, upload_bytes)
    routes = [
        Route("/about", api.about),
        Route("/subjects", api.subjects),
        Route("/corrections.csv", api.corrections),
        Route("/predict", api.predict, methods=["POST"], max_body_size=upload_bytes),
        Route("/cases", api.upload, methods=["POST"], max_body_size=upload_bytes),
        Route("/cases/{key}", api.case, methods=["GET", "PATCH"], max_body_size=_MOST_JSON),
        Route("/cases/{key}/thumbnail", api.thumbnail),
        Route("/cases/{key}/views/{view:int}", api.view),
    ]
    return Starlette(
        routes=[
            Mount("/api", routes=routes, middleware=[Middleware(RequireToken, token)]),
            Mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True)),
        ],
        exception_handlers={UserError: _refusal, HTTPException: _refusal},
    )


class _Api:
    """Starlette runs the plain methods on threads. The others first wait for a request's body."""

    def __init__(self, cases: Cases, title: str, upload_bytes: int) -> None:
        self.cases, card, gallery = cases, cases.model.card, cases.gallery
        self.description = {
            "title": title,
            "model": card.config.variant,
            "classes": card.meaning.classes,
            "concepts": card.meaning.concepts if card.config.kind.has_concepts else (),
            "inputs": card.meaning.variables,
            "two_sided": [own.name for own in card.meaning.concepts if is_two_sided(own)],
            "threshold": card.decision.threshold,
            "needs_masks": card.needs_masks,
            "views": card.meaning.views,
            "embeddings": bool(card.embeddings),
            "upload_bytes": upload_bytes,
            "split": gallery.subjects.dataset.split if gallery else None,
            "notes": gallery.subjects.notes if gallery else [],
            "kept": gallery.kept_choices() if gallery else [],
        }

    def about(self, _: Request) -> Response:
        return _json(self.description)

    def subjects(self, request: Request) -> Response:
        query, gallery = (
            validate(Query, dict(request.query_params), "The query"),
            self.cases.gallery,
        )
        corrected = self.cases.corrections.keys
        return _json(gallery.listing(query, corrected) if gallery else Listing(0, 0, []))

    def corrections(self, _: Request) -> Response:
        shown = self.cases.gallery.places if self.cases.gallery else ()
        return Response(self.cases.corrections.table(shown), media_type="text/csv")

    def thumbnail(self, request: Request) -> Response:
        return Response(self.cases.thumbnail(request.path_params["key"]), media_type="image/jpeg")

    def view(self, request: Request) -> Response:
        picture = self.cases.picture(**request.path_params, column=request.query_params.get("map"))
        return Response(picture, media_type="image/png")

    async def case(self, request: Request) -> Response:
        changes = _changes(await request.body()) if request.method == "PATCH" else {}
        key = request.path_params["key"]
        return _json(await run_in_threadpool(self.cases.correct, key, changes))

    async def upload(self, request: Request) -> Response:
        async with request.form(max_files=_MOST_FILES) as form:
            files, inputs = (
                await _subject_files(form, self.cases.model.card, "inputs"),
                _field(form, "inputs"),
            )
        return _json(await run_in_threadpool(self.cases.upload, files, inputs))

    async def predict(self, request: Request) -> Response:
        async with request.form(max_files=_MOST_FILES) as form:
            files = await _subject_files(form, self.cases.model.card, "inputs", "set")
            inputs, changes = _field(form, "inputs"), _field(form, "set")
        given = {name: own for name, own in changes.items() if own is not None}
        return _json(await run_in_threadpool(self.cases.predict, files, inputs, given))


async def _subject_files(form: FormData, card: Card, *others: str) -> Upload:
    """The form's images, named views and masks. A file's name is only shown, and never opened."""
    files: dict[str, list[File]] = {name: [] for name in ("image", *card.meaning.views, "mask")}
    for name, part in form.multi_items():
        place_of(name, [*files, *others], "field")
        if name in files:
            if not isinstance(part, UploadFile):
                raise UserError(f"`{name}` is text. Send the file, as curl -F {name}=@FILE does.")
            shown = PureWindowsPath(part.filename or "").name or name
            files[name].append(File(Path(shown), await part.read()))
    masks = files.pop("mask")
    if not any(files.values()):
        fields = "` or `".join(card.meaning.views or ["image"])
        raise UserError(f"No image came. Send a multipart form with a file named `{fields}`.")
    names = ["" if name == "image" else name for name, own in files.items() for _ in own]
    return Upload([file for own in files.values() for file in own], masks, names)


def _field(form: FormData, name: str) -> dict[str, str | None]:
    text, *others = form.getlist(name) or ["{}"]
    if others or isinstance(text, UploadFile):
        raise UserError(f"Give `{name}` once, as text: {_EXAMPLES[name]}")
    return _changes(text, name)


def _changes(text: str | bytes, field: str = "set") -> dict[str, str | None]:
    try:
        changes = Changes.model_validate_json(text).root
    except ValueError:
        what = "corrections" if field == "set" else field
        raise UserError(f"Give {what} as JSON, such as {_EXAMPLES[field]}") from None
    return {name: None if value is None else str(value) for name, value in changes.items()}


def _json(content: object) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), media_type="application/json")


def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    status = 404 if isinstance(error, NotFound) else 500 if isinstance(error, StorageError) else 400
    return JSONResponse({"error": str(error)}, status)
