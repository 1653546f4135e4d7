"""An adapted model as a file that runs without this package."""

import copy
import importlib.util
import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import DaermError
from .files import replacing

_TOLERANCE = 1e-3  # of the largest logit, or of 1 if all are smaller
Exported = Callable[[Tensor], Tensor]


def check_exportable(path: Path) -> None:
    """Stop before any work if this environment cannot write the format that the suffix of `path` asks for."""
    has_dynamic_shapes = hasattr(torch, "export") and hasattr(torch.export, "Dim")
    if not has_dynamic_shapes:
        raise DaermError(f"Exporting needs a later torch than {torch.__version__}. Upgrade torch.")
    has_onnx = all(importlib.util.find_spec(package) for package in ("onnxscript", "onnxruntime"))
    if _is_onnx(path) and not has_onnx:
        raise DaermError('ONNX is an extra. Run `pip install "domainbed-daerm[onnx]"`, or write a .pt2.')


@torch.no_grad()
def write_export(network: nn.Module, example: Tensor, path: Path) -> float:
    """Export `network` for a CPU and any batch size, then read the file back and check its logits.

    Parameters
    ----------
    network
        A module from inputs to logits. It is not changed.
    example
        A batch of one or more real inputs.
    path
        A .onnx file, or a .pt2 file of torch.export. It appears only if the check passes.

    Returns
    -------
    The largest difference between the file's logits and the network's.
    """
    network = copy.deepcopy(network).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    # The network is traced on 2 inputs and checked on 4 and on 1, which shows that the batch size is free.
    x = example.cpu()[torch.arange(5) % len(example)].contiguous()
    expected = network(x)
    write = _write_onnx if _is_onnx(path) else _write_pt2
    with replacing(path) as scratch:
        exported = write(network, x[:2], scratch)
        found = torch.cat([exported(batch) for batch in x.split(4)])
        difference = float((found - expected).abs().max())
        allowed = _TOLERANCE * max(float(expected.abs().max()), 1)
        if math.isnan(difference) or difference > allowed:
            raise DaermError(f"The exported model's logits differ by {difference:.3g}. Try the other format.")
    return difference


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _any_batch_size() -> tuple[dict[int, Any]]:
    return ({0: torch.export.Dim("batch")},)


def _write_onnx(network: nn.Module, example: Tensor, path: Path) -> Exported:
    """Write the file, and return a function that runs it."""
    import onnxruntime

    program: Any = torch.onnx.export(
        network,
        (example,),
        dynamo=True,
        dynamic_shapes=_any_batch_size(),
        input_names=["inputs"],
        output_names=["logits"],
        verbose=False,
    )
    path.write_bytes(program.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])

    def run(x: Tensor) -> Tensor:
        (logits,) = session.run(None, {"inputs": x.numpy()})
        return torch.from_numpy(logits)

    return run


def _write_pt2(network: nn.Module, example: Tensor, path: Path) -> Exported:
    """Write the file, and return a function that runs it."""
    # The file keeps the example that was traced, so it gets zeros in place of the user's data.
    program = torch.export.export(network, (torch.zeros_like(example),), dynamic_shapes=_any_batch_size())
    content = io.BytesIO()  # torch's own writer reports a full disk as a fault of its own
    torch.export.save(program, content)
    path.write_bytes(content.getbuffer())
    with path.open("rb") as file:
        return torch.export.load(file).module()
