"""`serve`: a web page and a JSON API for a model or a run."""

import ipaddress
import os
import re
import secrets
import socket
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Self

import uvicorn

from cbmtune.cbm.saved.card import FORMAT as MODEL_FORMAT
from cbmtune.cbm.saved.model import Model
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.paths import resolve_output
from cbmtune.cluster.storage.uris import Store, open_store
from cbmtune.tuning.api.site_data import NameMaps
from cbmtune.tuning.outputs.choice import choose
from cbmtune.tuning.outputs.progress import say
from cbmtune.tuning.serve import subjects
from cbmtune.tuning.serve.app import create_app
from cbmtune.tuning.serve.cases import Cases
from cbmtune.tuning.serve.corrections import Corrections
from cbmtune.tuning.serve.gallery import Gallery
from cbmtune.tuning.serve.guard import HEADERS
from cbmtune.tuning.state.run import RUN, read_run

_TOKEN = "CBM_TUNE_TOKEN"


class Server:
    """A server that runs on a thread of this process, until it is closed."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket, token: str) -> None:
        host, port = listener.getsockname()[:2]
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.gethostname()
        host = f"[{host}]" if ":" in host else host
        self.address, self.token = f"{'https' if config.is_ssl else 'http'}://{host}:{port}", token
        self.link = f"{self.address}/#token={token}"
        self._server = uvicorn.Server(config)
        self._thread = Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Serve until Ctrl-C."""
        with self, suppress(KeyboardInterrupt):
            while self._thread.is_alive():
                self._thread.join(0.5)

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(
    source: str | Path,
    data: str | Path | None = None,
    *,
    split: str | None = None,
    corrections: str | Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8750,
    certificate: str | Path | None = None,
    upload_mb: float = 64,
    id: str | None = None,
    variant: str | None = None,
    point: int | None = None,
    names: NameMaps | None = None,
    trust: bool = False,
    wait: bool = True,
) -> Server:
    """Serve a model or a run until Ctrl-C, or with `wait=False` until the result is closed.

    The gallery shows the development subjects of `data`, or the `split` that is named. By default
    the data are those of the run, or those that the model was trained on. `id`, `variant` and
    `point` choose from a run as they do for `best`. With `port=0` any free port is taken.
    """
    token = os.environ.get(_TOKEN) or secrets.token_urlsafe(24)
    if not re.fullmatch(r"[\w-]{16,}", token, re.ASCII):
        raise UserError(f"{_TOKEN} must be 16 or more letters, digits, - and _. Set another.")
    if not 0 < upload_mb < float("inf"):
        raise UserError(f"--upload-mb is {upload_mb}. Give a size above 0.")
    store = open_store(source)
    saved = Corrections(_corrections_store(store, corrections))
    listener = _listen(host, port)  # A busy port is told before the slow work.
    try:
        model, shown = _open(store, data, split, names, trust, (id, variant, point))
        cases = Cases(model, Gallery(model.card, shown) if shown else None, saved)
        app = create_app(cases, store.uri.rpartition("/")[2], token, round(upload_mb * 1e6))
        config = uvicorn.Config(
            app,
            headers=HEADERS,
            log_config=None,
            access_log=False,  # A query may hold a patient's id.
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=5,
            ssl_certfile=certificate,
        )
        try:
            config.load()
        except OSError as error:
            raise UserError(
                f"Cannot use the certificate {certificate}: {error.strerror}. Give a PEM file "
                "with the certificate and its key."
            ) from None
    except BaseException:
        listener.close()
        raise
    if not (certificate or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
        say("Images and the token will cross the network unencrypted. Give --certificate.")
    server = Server(config, listener, token)
    say(f"Corrections are saved in {saved.store.uri}\nOpen {server.link}")
    if wait:
        server.wait()
    return server


def _open(
    store: Store,
    data: str | Path | None,
    split: str | None,
    names: NameMaps | None,
    trust: bool,
    choice: tuple[str | None, str | None, int | None],
) -> tuple[Model, subjects.Subjects | None]:
    if store.exists(MODEL_FORMAT.file):
        if choice != (None, None, None):
            raise UserError(f"{store.uri} is one model. Give a run to choose from.")
        model = Model.load(store.uri, trust)
        subjects.require_images(model.card.config)
        data = data or subjects.training_data(model)
    elif store.exists(RUN):
        run = read_run(store.uri)
        model, held_out = subjects.open_run(run, choose(run, *choice).id, trust)
        data = data or run.spec.data
        if not names and (own := subjects.out_of_fold(held_out, str(data), split)):
            return model, own
    else:
        raise UserError(
            f"{store.uri} holds no model or run: it has no {MODEL_FORMAT.file} or {RUN}. Check the "
            "location."
        )
    if data:
        return model, subjects.open_subjects(model, str(data), split, names)
    if split or names:
        raise UserError("--split and the --map options need a data set. Give --data.")
    return model, None


def _corrections_store(source: Store, chosen: str | Path | None) -> Store:
    """By default beside the source and not in it: they name patients, and a model is handed on."""
    is_bucket = source.remote and source.uri.count("/") == 2  # Beside it lies another bucket.
    beside = f"{source.uri}{'/' if is_bucket else '-'}corrections"
    return open_store(resolve_output(str(chosen or beside)))


def _listen(host: str, port: int) -> socket.socket:
    if not host.strip():  # It would mean every interface.
        raise UserError("--host is empty. Give an address, or leave it out.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        ) from None
