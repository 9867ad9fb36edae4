"""GPU selection under Slurm, with the variables that Slurm 22.05 sets on nodes of four GPUs."""

import pytest

from attnseg import AttnsegError
from attnseg.cli.process_group import select_task_gpus


def make_environment(visible_gpus, tasks_per_node, node_id=0, local_id=0):
    return {
        "CUDA_VISIBLE_DEVICES": visible_gpus,
        "SLURM_GPUS_ON_NODE": "4",
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "SLURM_NODEID": str(node_id),
        "SLURM_LOCALID": str(local_id),
    }


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (make_environment("0,1,2,3", "4(x2)", 1, 3), [3]),
        (make_environment("0,1,2,3", "2(x2)", 1, 1), [2, 3]),
        (make_environment("0,1,2,3", "1(x2)", 1), [0, 1, 2, 3]),
        (make_environment("0,1,2,3", "4(x2),2,1", 2), [0, 1]),
        (make_environment("2,3", "2(x2)", 0, 1), [0, 1]),  # --gpus-per-task=2
        (make_environment("0", "4", 0, 3), [0]),
        (make_environment("0,1,2,3", "4") | {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ({"SLURM_LOCALID": "1"}, None),
    ],
)
def test_node_gpus_are_divided_among_tasks(environment, expected):
    assert select_task_gpus(environment) == expected


@pytest.mark.parametrize("tasks", ["3", "8"])
def test_uneven_gpu_division_is_rejected(tasks):
    with pytest.raises(AttnsegError, match="--ntasks-per-node"):
        select_task_gpus(make_environment("0,1,2,3", tasks))
