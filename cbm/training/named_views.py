"""Frozen features of named views: each name's usual vector, and the fused vectors for a solver."""

import numpy as np
import torch
from torch import Tensor

from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.fusion import ByName
from cbmtune.cbm.heads import Outputs
from cbmtune.cbm.training.batches import Member
from cbmtune.cbm.training.loader import FeatureLoader
from cbmtune.datasets.dataset import Dataset

_VIEWS_AT_ONCE = 2048


def usual_views(member: Member, dataset: Dataset, feed: FeatureLoader) -> Tensor:
    """[1, N, D] the mean vector of each name among the member's training subjects."""
    names = range(len(dataset.schema.views))
    return torch.tensor(
        np.stack([feed.moments(member.subjects, member.copy, n)[0] for n in names])
    )[None]


def fused_by_name(member: Member, dataset: Dataset, feed: FeatureLoader) -> Array:
    """[subjects, N × D] for every subject, as the member's own fusion gives them."""
    usual = usual_views(member, dataset, feed)
    fusion = ByName(1, *usual.shape[1:]).to(feed.device)
    fusion.usual.copy_(usual)
    fused = np.empty((len(dataset), usual.numel()), np.float32)
    parts = min(len(dataset), 1 + int(feed.offsets[-1]) // _VIEWS_AT_ONCE)
    for subjects in np.array_split(np.arange(len(dataset)), parts):
        views = feed.gather(subjects[None], np.array([[member.copy]]))
        out = views.through(lambda own, present, *_: Outputs(fusion(own, present)), views.rows)
        fused[subjects] = out.concepts[0].cpu().numpy()
    return fused
