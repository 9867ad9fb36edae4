"""A small `apam` on ResNet-18 for CamVid, sized for two CPU cores."""

from ml_collections import ConfigDict

from attnseg.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data.name = "camvid"
    config.augment.update(crop=(256, 256), scale_range=(0.75, 1.5))
    config.model.update(backbone="resnet18", output_stride=16)
    config.model.apam.update(width=128, bases=8, decoder_width=128)
    config.loss.class_balance = 0.3  # Without it, a short run underfits the rare classes.
    config.optimizer.head_multiplier = 10.0
    config.train.update(steps=1500, batch_size=8, checkpoint_every=200, eval_every=750)
    return config
