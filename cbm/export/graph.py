"""A model as an ONNX graph, and that graph's answers beside the model's own."""

import copy
import logging
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from cbmtune.cbm.encoders.pretrained import RADIOMICS
from cbmtune.cbm.evaluation.metrics import Array
from cbmtune.cbm.export.network import Network, view_slots
from cbmtune.cbm.saved.model import Model
from cbmtune.cluster.errors import UserError

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Otherwise ONNX Runtime reports to Microsoft.
try:
    import onnxruntime
    import onnxscript  # noqa: F401
except ImportError:
    raise UserError("export needs an extra: pip install '.[onnx]'") from None

OPSET = 18
INPUTS, OUTPUTS = ["pixels", "corrections", "variables"], ["probabilities", "concepts"]
_MOST_BYTES = 2**31

Case = tuple[Array, Array, Array]
"""One subject's pixels, corrections and clinical variables. A graph may lack the last."""


def in_float32(model: Model) -> Model:
    """A copy on the CPU that computes in float32. ONNX Runtime has no bfloat16 there."""
    members = copy.deepcopy(model.members)
    for member in members:
        member.heads.cpu().requires_grad_(False)
        for encoder in member.encoder.cpu().requires_grad_(False).each:
            encoder.precision = "float32"
    card = model.card.model_copy(update={"precision": "float32"})
    return replace(model, card=card, members=members)


def to_onnx(model: Model) -> bytes:
    """The graph of a model from `in_float32`."""
    card, network = model.card, Network(model).eval()
    if card.architecture == RADIOMICS:
        raise _refusal("its radiomic features are computed by scikit-image, and not by a network")
    config, views = card.config, min(2, view_slots(card) or 2)
    pixels = torch.zeros(views, config.size, config.size, 3 + config.silhouette, dtype=torch.uint8)
    widths = len(card.meaning.columns), len(card.meaning.of_variables.columns)
    others = [torch.zeros(width) for width in widths if width]
    fixed = [None] * len(others)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            # Exported apart, since torch.onnx would fall back on a fixed number of views.
            program = torch.export.export(
                network,
                (pixels, *others),
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC} if views > 1 else None, *fixed),
            )
            graph = torch.onnx.export(
                program,
                input_names=INPUTS[: 1 + len(others)],
                output_names=OUTPUTS,
                dynamic_shapes=({0: "views"} if views > 1 else None, *fixed),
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
        feeds = ({n: x for n, x in zip(INPUTS, case, strict=True) if x.size} for case in cases)
        return np.stack([session.run(OUTPUTS, feed)[0] for feed in feeds])
    except Exception as error:  # Its errors share no narrower class.
        raise _refusal(f"ONNX Runtime cannot run it ({_first_line(error)})") from error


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
