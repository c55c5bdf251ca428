"""`copy`: a data set, a run or a model, from a folder to S3 or back."""

from pathlib import Path

from cbmtune.cbm.saved.card import FORMAT as MODEL_FORMAT
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.paths import resolve_output
from cbmtune.cluster.storage.transfer import Contents, Copied, copy_files, visible
from cbmtune.cluster.storage.uris import Store, open_store
from cbmtune.datasets.format.manifest import MANIFEST, read_manifest
from cbmtune.tuning.outputs.progress import progress
from cbmtune.tuning.state.run import FOLDS, RUN


def copy(source: str | Path, target: str | Path) -> Copied:
    """Copy a data set, a run or a model. Each place is a folder or an `s3://` URI.

    Every file is checked. The same call again resumes a copy, or brings it up to date.
    """
    store = open_store(source)
    with progress("files") as update:
        return copy_files(
            store, open_store(resolve_output(str(target))), lambda: _contents(store), update
        )


def _contents(store: Store) -> Contents:
    """A data set or a model may share its folder with patients' files, which are left out."""
    checksums: dict[str, str | None] = {}
    last = []
    if store.exists(RUN):
        checksums |= dict.fromkeys(visible(store.list()))
        last += [FOLDS, RUN]  # A sweep refuses a folder that has files but neither of these.
    if store.exists(MANIFEST):
        checksums |= {part.name: part.sha256 for part in read_manifest(store).parts}
        last.append(MANIFEST)
    if store.exists(MODEL_FORMAT.file):
        from cbmtune.cbm.saved.model import CARD_TEXT, WEIGHTS  # Imports torch.

        checksums[WEIGHTS] = MODEL_FORMAT.read(store).get("weights_sha256")
        checksums |= {CARD_TEXT: None} if store.exists(CARD_TEXT) else {}
        last.append(MODEL_FORMAT.file)
    if not last:
        raise UserError(
            f"{store.uri} holds no data set, run or model: it has no {MANIFEST}, {RUN} or "
            f"{MODEL_FORMAT.file}. Check the location."
        )
    return Contents(checksums | dict.fromkeys(last), last)
