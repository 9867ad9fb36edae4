"""`apam` on ResNet-101 for VOC 2012 + SBD, with mmsegmentation's settings.

This recipe has not been trained to completion.
"""

from ml_collections import ConfigDict

from attnseg.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data.update(name="vocsbd", train_split="train_aug")
    return config
