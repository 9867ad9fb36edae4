"""`dafe` on ResNet-101 for Cityscapes, with mmsegmentation's settings.

This recipe has not been trained to completion.
"""

from ml_collections import ConfigDict

from attnseg.configs import cityscapes_apam_r101


def get_config() -> ConfigDict:
    config = cityscapes_apam_r101.get_config()
    config.model.head = "dafe"
    return config
