"""`apam` on ResNet-101 for the 1,464 training images of VOC 2012.

The settings are mmsegmentation's for VOC + SBD, with half the steps for a seventh of the data.

This recipe has not been trained to completion.
"""

from ml_collections import ConfigDict

from attnseg.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.train.update(steps=20_000, eval_every=2_000)
    return config
