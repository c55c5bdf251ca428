"""The steps of an import in their order, from a table that has been read to a stored data set."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
from pydantic import ValidationError

from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.uris import Store, open_store
from cbmtune.datasets.format.audit import Audit
from cbmtune.datasets.format.manifest import MANIFEST, Manifest
from cbmtune.datasets.groups import Indices
from cbmtune.datasets.images.embeddings import as_vectors
from cbmtune.datasets.images.frames import UnreadableImage
from cbmtune.datasets.images.steps import DECODER, Embedding, Preparation, Steps
from cbmtune.datasets.importing.cohort import Cohort
from cbmtune.datasets.importing.duplicates import Digests, Duplicates
from cbmtune.datasets.importing.patients import HEADER_PATIENT, join_patients
from cbmtune.datasets.importing.preparing import prepare_all
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.datasets.importing.splits import seal_share
from cbmtune.datasets.importing.subjects import build_cohort
from cbmtune.datasets.importing.survey import choose_scales, survey
from cbmtune.datasets.importing.writer import Options, write_dataset
from cbmtune.datasets.spreadsheet.patient_columns import may_name_patients
from cbmtune.datasets.spreadsheet.tables import Table
from cbmtune.datasets.words import normalise


def import_table(
    table: Table, recipe: Recipe, like: Preparation | None, store: Store, options: Options
) -> tuple[Manifest, Audit]:
    """Write the data set. `like` is a preparation to use in place of the recipe's steps."""
    cohort = build_cohort(table, recipe)
    if recipe.embeddings:
        preparation = like or Preparation(decoder=DECODER, embedding=_embedding(cohort, recipe))
    else:
        cohort, preparation = _surveyed(cohort, recipe, like)
    if recipe.test:
        sharing = _sharing_images(cohort, preparation, options)
        subjects = seal_share(cohort.subjects, sharing, recipe.test, recipe.seed)
        cohort = replace(cohort, subjects=subjects)
    options = replace(options, paths=not _paths_name_patients(recipe))
    return write_dataset(cohort, preparation, store, options)


def _paths_name_patients(recipe: Recipe) -> bool:
    """Whether a path holds a patient's identifier that the data set would otherwise not store."""
    stored = set(map(normalise, filter(None, [recipe.id, recipe.group, *recipe.keep])))
    columns = {normalise(name): name for pattern in recipe.patterns for name in pattern.columns}
    # Without --id, a subject is named by the values in its patterns.
    return bool(recipe.id) and any(
        may_name_patients(columns[key]) for key in columns.keys() - stored
    )


def _embedding(cohort: Cohort, recipe: Recipe) -> Embedding:
    """That of most of the first subjects. Writing names the files that differ or are unreadable."""
    widths: Counter[int] = Counter()
    for source in (own for subject in cohort.subjects[:32] for own in subject.sources[:1]):
        with suppress(UnreadableImage):
            widths[as_vectors(source.embeddings()).shape[-1]] += 1
    width = max(widths, key=widths.__getitem__, default=1)
    return Embedding(width=width, columns=recipe.embedding_columns)


def _surveyed(
    cohort: Cohort, recipe: Recipe, like: Preparation | None
) -> tuple[Cohort, Preparation]:
    """The cohort with the patients in its files' headers, and the preparation of its images."""
    surveys = survey(cohort.subjects, recipe.steps)
    has_patients = any(each.patients for each in surveys)
    if has_patients and normalise(HEADER_PATIENT) not in map(normalise, recipe.not_patient):
        cohort = join_patients(cohort, {HEADER_PATIENT: [each.patients for each in surveys]})
    if like:
        preparation = like
        described = dict.fromkeys(like.scales, f"as in {recipe.like}")
    else:
        scales, described = choose_scales(cohort.subjects, surveys, recipe.steps)
        preparation = Preparation(**dict(recipe.steps), decoder=DECODER, scales=scales)
    return replace(cohort, scales=described), preparation


def preparation_to_follow(given: Recipe) -> Preparation | None:
    """The preparation of the model or data set in `--like`. Conflicting options are refused."""
    if not given.like:
        return None
    store = open_store(given.like)
    try:
        name = next(filter(store.exists, ("model.json", MANIFEST)))
        like = Preparation.model_validate(json.loads(store.read(name))["preparation"])
    except (StopIteration, json.JSONDecodeError, KeyError, TypeError, ValidationError):
        raise UserError(
            f"--like is {given.like}, which holds no model or data set that can be read. "
            "Give the folder that `train` or `import` made."
        ) from None
    if bool(like.embedding) != bool(given.embeddings):
        option = "--embeddings" if like.embedding else "--images"
        raise UserError(f"{given.like} was made from {like.kind}. Give them with {option}.")
    for step in sorted(given.model_fields_set & Steps.model_fields.keys() - {"seed"}):
        if (asked := getattr(given, step)) != (theirs := getattr(like, step)):
            raise UserError(
                f"{step} is {asked}, but it is {theirs} in {given.like}. "
                "Leave it out, since --like sets it."
            )
    if like.cut and not (given.mask or given.public):
        raise UserError(f"The images of {given.like} were cut around masks. Add --mask.")
    return like


def _sharing_images(cohort: Cohort, preparation: Preparation, options: Options) -> Indices:
    """The pairs of subjects that share an image.

    This takes its own pass over the images, because the splits must be known before any is stored.
    """
    if preparation.embedding:
        return np.zeros((0, 2), np.int64)
    digests = []
    for result in prepare_all(cohort.subjects, preparation, options.address):
        digests.append(Digests.of(result.views))
        if options.progress:
            options.progress(len(digests), len(cohort.subjects))
    if not any(each.signatures for each in digests):  # Writing names the unreadable files.
        return np.zeros((0, 2), np.int64)
    return Duplicates.among(digests).pairs
