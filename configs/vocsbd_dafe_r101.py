"""`dafe` on ResNet-101 for VOC 2012 + SBD, with mmsegmentation's settings.

This recipe has not been trained to completion.
"""

from ml_collections import ConfigDict

from attnseg.configs import vocsbd_apam_r101


def get_config() -> ConfigDict:
    config = vocsbd_apam_r101.get_config()
    config.model.head = "dafe"
    return config
