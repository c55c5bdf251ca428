import gzip

import nibabel
import numpy as np
import pytest

from cbmtune.cluster.errors import UserError

HEAD = np.zeros((16, 16, 6), np.int16)  # Towards the right, the front and the top.
HEAD[12:, 12:] = 50 * np.arange(6)
HEAD[0, 0] = 255


def save(study, name, voxels, spacing=(1, 1, 3), turn=None, zipped=True):
    volume = nibabel.Nifti1Image(voxels, np.diag([*spacing, 1]))
    content = (volume.as_reoriented(np.array(turn)) if turn else volume).to_bytes()
    (study.folder / name).write_bytes(gzip.compress(content) if zipped else content)


@pytest.mark.parametrize(
    "options", [{}, {"zipped": False}, {"turn": [[2, -1], [0, 1], [1, -1]]}, {"spacing": (1, 1, 1)}]
)
def test_slices_are_axial_and_upright_however_the_volume_is_stored(study, options):
    views = study.files(lambda name, _: save(study, name, HEAD, **options), frames=3).pixels(16)
    assert views[:3, 0, 0, 0].tolist() == [50, 150, 250]  # The patient's right front is top left.
    assert views[:3, -1, -1, 0].tolist() == [255] * 3


def test_a_mask_volume_picks_the_slices_and_cuts_them(study):
    mask = np.zeros_like(HEAD)
    mask[12:, 12:, 2] = 1

    def write(name, _):
        save(study, name, HEAD)
        save(study, f"{name}.mask", mask, turn=[[0, -1], [1, 1], [2, -1]])

    views = study.files(write, mask="{id}.img.mask", mask_margin=0).pixels(8)
    assert len(views) == 2 and (views == 100).all()


@pytest.mark.parametrize(
    ("volumes", "brightest"),
    [([HEAD - 1000, HEAD - 745], [128, 255]), ([HEAD, HEAD * 20], [255, 255])],
    ids=["CT", "MR"],
)
def test_volumes_share_a_scale_unless_their_gains_differ(study, volumes, brightest):
    data = study.files(lambda name, number: save(study, name, volumes[number]), frames=1)
    assert data.pixels(16).max(axis=(1, 2, 3)).tolist() == brightest


def test_a_time_series_is_refused(study):
    with pytest.raises(UserError, match="2 volumes in one file"):
        study.files(lambda name, _: save(study, name, np.stack([HEAD, HEAD], axis=3)))
