"""`voc_apam_r101` on ResNet-50. Not yet run to its end."""

from ml_collections import ConfigDict

from attnseg.configs import voc_apam_r101


def get_config() -> ConfigDict:
    config = voc_apam_r101.get_config()
    config.model.backbone = "resnet50"
    return config
