"""`dafe` on ResNet-101 for the 1,464 training images of VOC 2012.

This recipe has not been trained to completion.
"""

from ml_collections import ConfigDict

from attnseg.configs import voc_apam_r101


def get_config() -> ConfigDict:
    config = voc_apam_r101.get_config()
    config.model.head = "dafe"
    return config
