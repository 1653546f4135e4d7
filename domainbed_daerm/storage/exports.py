"""An adapted model as a file that runs without this package."""

import copy
import importlib.util
from pathlib import Path

import torch
from torch import Tensor, nn

from ..core.errors import DaermError
from .atomic import replacing


def check_exportable(path: Path) -> None:
    if not hasattr(getattr(torch, "export", None), "Dim"):
        raise DaermError(f"Exporting needs a later torch than {torch.__version__}. Upgrade torch.")
    if path.suffix.lower() == ".onnx" and not all(map(importlib.util.find_spec, ("onnxscript", "onnxruntime"))):
        raise DaermError('ONNX is an extra. Run `pip install ".[onnx]"` in this project, or write a .pt2.')


@torch.no_grad()
def write_export(network: nn.Module, example: Tensor, path: Path) -> float:
    """For a CPU and any batch size. The file is read back and run; returns the largest difference in its logits."""
    network = copy.deepcopy(network).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    x = example.cpu()[torch.arange(5) % len(example)].contiguous()
    shapes, expected = ({0: torch.export.Dim("batch")},), network(x)
    with replacing(path) as scratch:
        if path.suffix.lower() == ".onnx":
            import onnxruntime

            names = {"input_names": ["inputs"], "output_names": ["logits"]}
            program = torch.onnx.export(network, (x[:2],), dynamo=True, dynamic_shapes=shapes, verbose=False, **names)  # type: ignore
            scratch.write_bytes(program.model_proto.SerializeToString())  # type: ignore[union-attr]
            session = onnxruntime.InferenceSession(scratch.read_bytes(), providers=["CPUExecutionProvider"])
            found = [torch.from_numpy(session.run(None, {"inputs": part.numpy()})[0]) for part in x.split(4)]
        else:
            with scratch.open("wb") as file:  # a copy, since the file keeps the example's whole storage
                torch.export.save(torch.export.export(network, (torch.zeros_like(x[:2]),), dynamic_shapes=shapes), file)
            with scratch.open("rb") as file:
                found = list(map(torch.export.load(file).module(), x.split(4)))
        if not (error := float((torch.cat(found) - expected).abs().max())) <= 1e-3 * max(expected.abs().max(), 1):
            raise DaermError(f"The exported model's logits differ by {error:.3g}. Try the other format.")
    return error
