"""`apam` on ResNet-101 for Cityscapes, with mmsegmentation's settings.

This recipe has not been trained to completion.
"""

from ml_collections import ConfigDict

from attnseg.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data.name = "cityscapes"
    config.augment.crop = (512, 1024)
    config.train.update(steps=80_000, batch_size=8, eval_every=8_000)
    return config
