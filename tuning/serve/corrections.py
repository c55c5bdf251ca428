"""The corrections that people made, kept as one small JSON file for each case."""

import json
import re
from collections.abc import Collection

from natsort import natsorted

from cbmtune.cbm.table_formats import to_csv
from cbmtune.cluster.documents import validate
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.store import Store
from cbmtune.datasets.schema import Frozen
from cbmtune.tuning.state.ledger import at_once

_FILE = re.compile(r"([0-9a-f]{32})\.json")


class Correction(Frozen):
    concept: str
    corrected: str | float
    predicted: str | float
    recorded: str | float | None
    saved: str
    """When it was made, in UTC."""


class Record(Frozen):
    """A case's corrections, with the model's answers when the last was made."""

    id: str
    uploaded: bool
    label: str | None
    prediction_before: str
    prediction_after: str
    corrections: tuple[Correction, ...]


class Corrections:
    """Files are named by the cases' keys, so that several data sets may share a folder."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.keys = self._stored_keys()
        """The cases that have corrections. It is replaced and never changed, for other threads."""

    def read(self, key: str) -> Record | None:
        source = f"{self.store.uri}/{key}.json"
        try:
            return validate(Record, json.loads(self.store.read(f"{key}.json")), source)
        except FileNotFoundError:
            return None
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise UserError(f"{source} is damaged. Restore it, or move it away.") from None

    def write(self, key: str, record: Record) -> None:
        if record.corrections:
            self.store.write(f"{key}.json", record.model_dump_json(indent=2).encode())
            self.keys = self.keys | {key}
        else:
            self.store.delete(f"{key}.json")
            self.keys = self.keys - {key}

    def table(self, shown: Collection[str]) -> bytes:
        """A CSV row for each correction of an upload, or of a subject whose key is `shown`."""
        keys = sorted(self._stored_keys())
        stored = zip(keys, at_once(self.store, self.read, keys), strict=True)
        records = [own for key, own in stored if own and (own.uploaded or key in shown)]
        rows = (
            vars(record) | vars(correction)
            for record in natsorted(records, key=lambda record: record.id)
            for correction in record.corrections
        )
        columns = ["id", *Correction.model_fields, *Record.model_fields]
        return to_csv(rows, [name for name in dict.fromkeys(columns) if name != "corrections"])

    def _stored_keys(self) -> frozenset[str]:
        return frozenset(found[1] for found in map(_FILE.fullmatch, self.store.list()) if found)
