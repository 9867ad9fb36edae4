"""The baseline's training script: `python -m benchmarks.pytorch.train DIRECTORY MODE LOG_EVERY`."""

import pickle
import sys
from pathlib import Path

from benchmarks import inputs
from benchmarks.pytorch.data import make_training_loader
from benchmarks.pytorch.tasks import make_train_step
from benchmarks.workloads import TOTAL_STEPS


def main(directory: Path, mode: str, log_interval: int) -> None:
    workload = pickle.loads(inputs.get_workload_path(directory).read_bytes())
    train_step, _ = make_train_step(workload, directory, mode)
    root = inputs.ensure_voc_dataset(workload, directory)
    loader = make_training_loader(root, workload.size, workload.image_count, TOTAL_STEPS)
    for step, batch in enumerate(loader, 1):
        loss = train_step(*batch)
        if step == 1 or step % log_interval == 0:
            print(f"step {step}/{TOTAL_STEPS}, loss {loss.item():.3f}", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
