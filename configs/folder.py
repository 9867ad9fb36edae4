"""Your own dataset: a small `apam` on a frozen DINOv2-S. Trains in minutes on two CPU cores."""

from ml_collections import ConfigDict

from attnseg.configs import camvid_apam_dinov2s_quick


def get_config() -> ConfigDict:
    config = camvid_apam_dinov2s_quick.get_config()
    config.data.name = "folder"
    # The fields that are 0 or empty are computed from the dataset.
    config.model.update(patch_stride=14, scale=0.0)
    config.augment.crop = ()
    config.train.update(steps=0, eval_every=0)
    config.eval.tile = 0
    return config
