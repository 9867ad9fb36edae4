"""`apam` on DINOv2-S for the 1,464 training images of VOC 2012, for 60 epochs.

The learning rates, crop size and schedule are those of UniMatch V2's supervised baseline.

This recipe has not been trained to completion.
"""

from ml_collections import ConfigDict

from attnseg.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.augment.crop = (518, 518)
    config.model.update(backbone="dinov2s", output_stride=8)
    config.model.apam.update(width=256, low_stage=1, decoder_width=128)
    config.optimizer.update(name="adamw", learning_rate=5e-6, head_multiplier=40.0)
    config.optimizer.weight_decay = 0.01
    config.train.update(steps=5_490, eval_every=1_000)
    return config
