"""`apam` on DINOv2-S for Cityscapes.

This recipe has not been trained to completion.
"""

from ml_collections import ConfigDict

from attnseg.configs import voc_apam_dinov2s


def get_config() -> ConfigDict:
    config = voc_apam_dinov2s.get_config()
    config.data.name = "cityscapes"
    config.augment.crop = (518, 1036)
    config.train.update(steps=40_000, batch_size=8, eval_every=4_000)
    return config
