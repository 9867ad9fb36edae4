"""Lowers a config's training step and inference for a GPU that need not be present."""

import jax
from jax.sharding import NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from attnseg.image_format import RGB_FORMAT, ImageFormat
from attnseg.inference.functional import lower_apply
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.runtime.cross_compilation import use_compile_only_gpu
from attnseg.runtime.gpu_specs import GpuSpec
from attnseg.training.builders import build_train_step
from attnseg.training.model_config import get_model_arguments


def lower_for_gpu(
    config: ConfigDict,
    num_classes: int,
    spec: GpuSpec,
    inference_batch_size: int = 1,
    image_format: ImageFormat = RGB_FORMAT,
) -> tuple[str, dict[str, jax.stages.Lowered]]:
    """Lower the programs that `train` and `apply` would run on one GPU, at `augment.crop`.

    Args:
        config: a config whose automatic fields are resolved.
        num_classes: the number of classes.
        spec: the GPU to compile for.
        inference_batch_size: the number of images in the inference program.
        image_format: the format of the input images.

    Returns:
        The compute dtype, and the programs "train_step" and "inference".
    """
    with use_compile_only_gpu(spec) as mesh:
        model = build_model(**get_model_arguments(config, num_classes, image_format))
        step = build_train_step(config, model, [1] * num_classes, mesh)
        images = model.make_image_spec(inference_batch_size, *config.augment.crop)
        inference_arguments = jax.tree.map(
            lambda leaf: leaf.update(sharding=NamedSharding(mesh, PartitionSpec())),
            (get_variable_shapes(model), images),
        )
        return model.dtype, {
            "train_step": step.lower((config.train.batch_size, *config.augment.crop)),
            "inference": lower_apply(model, *inference_arguments),
        }
