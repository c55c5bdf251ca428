"""Opening the JSON file that describes a data set, a run or a model, and checking its version."""

import json
from dataclasses import dataclass
from typing import Any

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.store import Store


@dataclass(frozen=True)
class Format:
    kind: str
    file: str
    version: int
    command: str
    """The `cbm-tune` command that creates one."""
    key: str = "format"
    """The key under which the file holds its format version."""

    def read(self, store: Store) -> dict[str, Any]:
        """The file's content, if it is of this version."""
        try:
            document: dict[str, Any] = json.loads(store.read(self.file))
            found = document[self.key]
            newer = found > self.version
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(
                f"{store.uri} holds no {self.kind}: it has no {self.file}. "
                f"Check the path, or make one with `cbm-tune {self.command}`."
            ) from None
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise self.damaged(store) from None
        if found != self.version:
            way_out = "Upgrade cbm-tune" if newer else f"Run `cbm-tune {self.command}` again"
            raise UserError(
                f"{store.uri} is a {self.kind} of format {found}, and this cbm-tune reads format "
                f"{self.version}. {way_out}."
            )
        return document

    def damaged(self, store: Store) -> UserError:
        return UserError(
            f"{store.uri}/{self.file} is damaged or not from cbm-tune. "
            f"Restore it, or make the {self.kind} anew with `cbm-tune {self.command}`."
        )
