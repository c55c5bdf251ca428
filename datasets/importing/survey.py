"""A first look at the files that are not ordinary pictures, for their intensities and patients."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.images.decoding import open_image
from cbmtune.datasets.images.frames import UnreadableImage
from cbmtune.datasets.images.intensity import Reading, Scale, choose_scale, take_reading
from cbmtune.datasets.images.readers.base import EIGHT_BIT
from cbmtune.datasets.images.readers.pictures import is_always_eight_bit
from cbmtune.datasets.images.steps import Steps
from cbmtune.datasets.importing.cohort import Subject
from cbmtune.datasets.importing.split_names import is_sealed
from cbmtune.datasets.threads import in_threads
from cbmtune.datasets.words import normalise

_BATCH = 32


@dataclass(frozen=True, slots=True)
class Survey:
    """The intensity readings and the DICOM patient ids of one subject's files."""

    readings: tuple[Reading, ...]
    patients: frozenset[str]


def survey(subjects: Sequence[Subject], steps: Steps) -> list[Survey]:
    batches = (subjects[at : at + _BATCH] for at in range(0, len(subjects), _BATCH))
    return list(chain(*in_threads(lambda each: list(map(partial(_survey, steps), each)), batches)))


def choose_scales(
    subjects: Sequence[Subject], surveys: Sequence[Survey], steps: Steps
) -> tuple[dict[str, Scale | None], dict[str, str]]:
    """Each kind of file's scale, and the same in words. Sealed splits have no say in it."""
    readings: dict[str, dict[bool, list[Reading]]] = defaultdict(lambda: defaultdict(list))
    for subject, own in zip(subjects, surveys, strict=True):
        for reading in own.readings:
            readings[reading.kind][is_sealed(subject.split)].append(reading)
    if steps.window and not readings.keys() - {EIGHT_BIT}:
        raise UserError("--window has no effect: no image has more than 8 bits. Leave it out.")
    scales, described = {}, {}
    for kind, by_sealed in sorted(readings.items()):
        scale, origin = choose_scale(by_sealed[False] or by_sealed[True], steps.window)
        scales[kind] = scale
        described[kind] = f"{scale[0]:g} to {scale[1]:g}, from {origin}" if scale else origin
    return scales, described


def _survey(steps: Steps, subject: Subject) -> Survey:
    readings, patients = [], set()
    for source in subject.sources:
        with suppress(UnreadableImage), source.image.reading() as stream:  # Preparing reports it.
            start = stream.read(132)
            if start.endswith(b"DICM") or not is_always_eight_bit(start):
                scan = open_image(stream)
                patients.add(normalise(scan.patient))
                readings += [take_reading(scan, steps.frames, steps.window)] if scan.kind else []
    return Survey(tuple(readings), frozenset(patients - {""}))
