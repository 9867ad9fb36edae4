"""A small `dafe` on ResNet-18 for CamVid, sized for two CPU cores."""

from ml_collections import ConfigDict

from attnseg.configs import camvid_apam_r18


def get_config() -> ConfigDict:
    config = camvid_apam_r18.get_config()
    config.augment.crop = (192, 192)  # Position attention is quadratic in the crop's area.
    config.model.update(head="dafe", output_stride=32)
    config.model.dafe.update(width=64, key_width=16, classifier_expansion=0, border_width=8)
    config.model.dafe.aux_weight = 0.4
    config.loss.class_balance = 0.4
    config.train.update(steps=1800, eval_every=900)
    return config
