"""Compares attnseg's ONNX export with PyTorch's, in onnxruntime on the CPU: `make bench-onnx`."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import inputs, results, runner
from benchmarks.results import ATTNSEG
from benchmarks.runner import Participant
from benchmarks.workloads import CLASS_COUNT, Workload

_HEADER = (
    "| Benchmark | attnseg export | PyTorch export | Speedup | Peak GiB, attnseg / PyTorch |\n"
    "|---|--:|--:|--:|--:|"
)
_WORKLOADS = [
    Workload("inference", head, backbone, "float32", 1, size)
    for head in ("apam", "dafe")
    for backbone, size in (("resnet50", (512, 512)), ("resnet18", (161, 225)))
]

# `runner.Participant` requires these two functions of the module that defines a task.
convert_to_numpy = np.asarray
get_peak_bytes = runner.read_peak_resident_bytes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onnx_export", description=__doc__)
    parser.add_argument(
        "--match", default="", metavar="REGEX", help="run only the benchmarks whose name matches"
    )
    name_pattern = parser.parse_args().match
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(_HEADER)
    with runner.open_scratch_directory() as directory:
        for workload in _WORKLOADS:
            if re.search(name_pattern, workload.name):
                print(_compare_exports(workload, directory), flush=True)


def write_graphs(workload: Workload, directory: Path) -> list[str]:
    """Export `<name>.onnx` for attnseg and each PyTorch attention variant; return the names."""
    import torch

    from attnseg.convert.export import export_graph
    from attnseg.labels import make_identity_schema
    from benchmarks.attnseg_tasks import load_model
    from benchmarks.pytorch import attention
    from benchmarks.pytorch.networks import Segmenter, list_position_attention_blocks
    from benchmarks.weights import write_weights

    write_weights(workload, directory)
    model, variables = load_model(workload, directory)
    label_schema = make_identity_schema({str(index): (0, 0, 0) for index in range(CLASS_COUNT)})
    export_graph(
        directory / f"{ATTNSEG}.onnx", "onnx", model, variables, label_schema, workload.size
    )

    class ChannelsLastSegmenter(Segmenter):
        """The baseline with the input and output layout of attnseg's graph."""

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            return super().forward(images.movedim(3, 1))["out"].movedim(1, 3)

    baseline = ChannelsLastSegmenter(**workload.model_arguments).eval()
    baseline.load_state_dict(torch.load(inputs.get_pytorch_weights_path(workload, directory)))
    images = torch.from_numpy(inputs.make_batch(workload)[0])
    blocks = list_position_attention_blocks(baseline)
    implementations = {"dense": attention.attend_dense}
    if blocks:
        implementations["chunked"] = attention.attend_chunked
    for name, implementation in implementations.items():
        for block in blocks:
            block.attend = implementation
        torch.onnx.export(
            baseline, (images,), directory / f"{name}.onnx", input_names=["images"], verbose=False
        )
    return [ATTNSEG, *implementations]


def prepare_session(workload: Workload, directory: Path, name: str) -> Callable[[], np.ndarray]:
    """Load `<name>.onnx`, and return the call that computes its logits."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(
        directory / f"{name}.onnx", options, ["CPUExecutionProvider"]
    )
    input_feed = {"images": inputs.make_batch(workload)[0]}
    return lambda: session.run(None, input_feed)[0]


def _compare_exports(workload: Workload, directory: Path) -> str:
    """Return the table row that compares attnseg's graph with the fastest PyTorch graph."""
    names = runner.call_in_subprocess("onnx_export.write_graphs", workload, directory)
    participants = {
        name: Participant("onnx_export.prepare_session", arguments=(name,)) for name in names
    }
    group = runner.BenchmarkGroup(workload, directory, participants, is_parallel=False)
    measurements = group.measure_participants()
    attnseg_measurement = measurements.pop(ATTNSEG)
    baseline = min(measurements.values(), key=lambda measurement: measurement.median_seconds)
    results.check_agreement(workload, attnseg_measurement, baseline)
    cells = results.format_pairwise_cells(attnseg_measurement, baseline)
    return results.format_cells(workload.name, *cells)


if __name__ == "__main__":
    main()
