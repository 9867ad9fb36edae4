"""Times inference and a training step for each head at its published width: `make bench-heads`."""

import argparse

import jax
import numpy as np

import attnseg
from attnseg.inference.profiling import count_model_costs, measure_median_seconds, profile_model
from attnseg.models.factory import build_model
from attnseg.models.heads import HEADS
from attnseg.runtime.devices import describe_devices
from attnseg.training.optimizer import make_poly_schedule, make_sgd
from attnseg.training.step import TrainState, TrainStep
from benchmarks.results import format_cells
from benchmarks.workloads import CLASS_COUNT

_BATCH_SIZE = 2
_CROP_SIZE = 256
_HEADER = (
    "| Head | Inference GMACs | ms | GMAC/s | Training step GMACs | ms | GMAC/s |\n"
    "|---|--:|--:|--:|--:|--:|--:|"
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.heads", description=__doc__)
    parser.add_argument("heads", nargs="*", help="the names of the heads to time (default: all)")
    heads = parser.parse_args().heads or HEADS
    print(f"{describe_devices()}\n\n{_HEADER}")
    for head in heads:
        inference_cells = _format_throughput(*_measure_inference(head))
        training_cells = _format_throughput(*_measure_train_step(head))
        print(format_cells(f"`{head}`", *inference_cells, *training_cells), flush=True)


def _measure_inference(head: str) -> tuple[float, float]:
    """Return the GMACs and seconds of inference on one 512x512 image, with ResNet-50."""
    model = build_model(head=head, backbone="resnet50", num_classes=CLASS_COUNT)
    profile = profile_model(model, (512, 512))
    return profile.gmacs, profile.latency_ms / 1000


def _measure_train_step(head: str) -> tuple[float, float]:
    """Return the GMACs and seconds of one training step, with ResNet-18.

    The GMACs are estimated as three inference passes, which omits the auxiliary classifiers.
    """
    model, variables = attnseg.create(
        head=head,
        backbone="resnet18",
        num_classes=CLASS_COUNT,
        key=jax.random.key(0),
        pretrained=False,
    )
    optimizer = make_sgd(make_poly_schedule(1e-4, 1000, 0.9), 0.9, 0.0, 1.0)
    train_step = TrainStep(model, optimizer, 0)
    state = TrainState(variables, optimizer.init(variables["params"]))
    rng = np.random.default_rng(0)
    label_shape = (_BATCH_SIZE, _CROP_SIZE, _CROP_SIZE)
    batch = {
        "image": rng.integers(0, 256, (*label_shape, 3), np.uint8),
        "label": rng.integers(0, CLASS_COUNT, label_shape, np.uint8),
        "size": np.full((_BATCH_SIZE, 2), _CROP_SIZE, np.int32),
    }

    def run_step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(train_step(state, batch, 0))

    gmacs = 3 * _BATCH_SIZE * count_model_costs(model, _CROP_SIZE, _CROP_SIZE).macs / 1e9
    return gmacs, measure_median_seconds(run_step)


def _format_throughput(gmacs: float, seconds: float) -> list[str]:
    return [f"{value:.0f}" for value in (gmacs, 1000 * seconds, gmacs / seconds)]


if __name__ == "__main__":
    main()
