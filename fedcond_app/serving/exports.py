"""A client's model with its preprocessing, as a file that runs without fedcond."""

import io
import json
import warnings
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from fedcond.errors import InputError, one_line
from fedcond_app.learning.setup import ModelSetup


class _Whole(nn.Module):
    def __init__(self, setup: ModelSetup, model: nn.Module) -> None:
        super().__init__()
        self.encoder, self.model, self._task = setup.encoder, model, setup.task

    def forward(self, raw: Tensor) -> Tensor:
        return self._task.predictions(self.model(self.encoder(raw)))


def as_program(setup: ModelSetup, model: nn.Module, threshold: float | None) -> bytes:
    archive, extras = io.BytesIO(), {"schema.json": _schema(setup, threshold)}
    torch.export.save(_traced(setup, model), archive, extra_files=extras)
    return archive.getvalue()


def as_onnx(setup: ModelSetup, model: nn.Module, threshold: float | None) -> bytes:
    if find_spec("onnxscript") is None:
        raise InputError("an .onnx file needs fedcond's `onnx` extra")
    output = "predictions" if setup.schema.regression else "probabilities"
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _traced(setup, model),
                input_names=["inputs"],
                output_names=[output],
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"ONNX cannot hold this model: {one_line(error.__cause__ or error)[:300]}"
        ) from None
    assert program is not None
    program.model.metadata_props["schema.json"] = _schema(setup, threshold)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # which name this machine's source files
    return bytes(program.model_proto.SerializeToString())


def _traced(setup: ModelSetup, model: nn.Module) -> torch.export.ExportedProgram:
    example, samples = torch.tensor(setup.made_up_inputs(2)), torch.export.Dim("samples")
    whole = _Whole(setup, model).eval()
    return torch.export.export(whole, (example,), dynamic_shapes=({0: samples},))


def _schema(setup: ModelSetup, threshold: float | None) -> str:
    """The notes name files and quote cells, so they stay behind."""
    agreed = setup.schema.model_dump(exclude={"notes"})
    return json.dumps({"format": 1, **agreed, "threshold": threshold})
