"""A model as an ONNX graph, and that graph's answers beside the model's own."""

import copy
import logging
import os
import warnings
from collections.abc import Sequence

import numpy as np
import torch

from cbmtune.cbm.encoders.pretrained import RADIOMICS
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.saved.network import view_slots
from cbmtune.cbm.saved.subject_views import NamedViews, SubjectViews
from cbmtune.cluster.errors import UserError

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Otherwise ONNX Runtime reports to Microsoft.
try:
    import onnxruntime
    import onnxscript  # noqa: F401
except ImportError:
    raise UserError("export needs an extra: pip install '.[onnx]'") from None

OPSET = 18
OUTPUTS = ["probabilities", "concepts"]
_MOST_BYTES = 2**31

Case = tuple[SubjectViews, Array, Array]
"""One subject's views, corrections and clinical variables. A graph may lack the last."""


def to_onnx(model: Model) -> bytes:
    card, network = model.card, copy.deepcopy(model.network).cpu().requires_grad_(False).eval()
    if card.architecture == RADIOMICS:
        raise _refusal("its radiomic features are computed by scikit-image, and not by a network")
    config, views = card.config, min(2, view_slots(card) or 2)
    pixels = torch.zeros(views, config.size, config.size, 3 + config.silhouette, dtype=torch.uint8)
    if embedding := card.preparation.embedding:
        pixels = torch.zeros(views, embedding.width)
    others = {"corrections": torch.zeros(len(card.meaning.columns))}
    if variables := card.meaning.of_variables.columns:
        others["variables"] = torch.zeros(len(variables))
    if config.fuses_by_name:
        others["names"] = torch.zeros(views, dtype=torch.int64)

    def shapes(count: object) -> dict[str, dict[int, object] | None]:
        each = {0: count} if views > 1 else None
        return {name: each if name in ("pixels", "names") else None for name in ("pixels", *others)}

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            # Exported apart, since torch.onnx would fall back on a fixed number of views.
            program = torch.export.export(
                network, (pixels,), others, dynamic_shapes=shapes(torch.export.Dim.DYNAMIC)
            )
            graph = torch.onnx.export(
                program,
                input_names=["embeddings" if embedding else "pixels", *others],
                output_names=OUTPUTS,
                dynamic_shapes=shapes("views"),
                opset_version=OPSET,
                verbose=False,
            )
    except Exception as error:  # Tracing runs users' code too, which may raise anything.
        raise _refusal(f"torch cannot make a graph of it ({_first_line(error)})") from error
    assert graph is not None
    weights = (value.const_value for value in graph.model.graph.initializers.values())
    if (size := sum(own.nbytes for own in weights if own is not None)) >= _MOST_BYTES:
        raise _refusal(f"its weights take {size / 2**30:.1f} GiB, and an ONNX file holds 2")
    for node in graph.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, which name this machine's folders
    return bytes(graph.model_proto.SerializeToString())


def graph_answers(graph: bytes, cases: Sequence[Case]) -> Array:
    """[n, C] the probabilities that ONNX Runtime gives."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        feeds = (_feed(session.get_inputs()[0].name, *case) for case in cases)
        return np.stack([session.run(OUTPUTS, feed)[0] for feed in feeds])
    except Exception as error:  # Its errors share no narrower class.
        raise _refusal(f"ONNX Runtime cannot run it ({_first_line(error)})") from error


def _feed(name: str, views: SubjectViews, corrections: Array, variables: Array) -> dict[str, Array]:
    feed = {"corrections": corrections} | ({"variables": variables} if variables.size else {})
    if isinstance(views, NamedViews):
        return feed | {name: views.values, "names": views.names}
    return feed | {name: views}


def model_answers(model: Model, cases: Sequence[Case]) -> Array:
    """[n, C] the probabilities that `predict` gives."""
    each = (model.encode_subjects([v], variables=[own]).predict(known) for v, known, own in cases)
    return np.concatenate([prediction.classes for prediction in each])


def _refusal(cause: str) -> UserError:
    return UserError(f"This model cannot be exported: {cause}. `cbm-tune predict` still runs it.")


def _first_line(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
