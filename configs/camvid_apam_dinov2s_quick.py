"""A small `apam` on a frozen DINOv2-S for CamVid. Trains in two minutes on two CPU cores."""

from ml_collections import ConfigDict

from attnseg.configs import camvid_apam_dinov2s


def get_config() -> ConfigDict:
    config = camvid_apam_dinov2s.get_config()
    config.augment.update(crop=(224, 224), scale_range=(0.75, 1.5))
    config.model.update(patch_stride=16, frozen="backbone")
    config.loss.class_balance = 0.3
    config.optimizer.update(learning_rate=3e-3, head_multiplier=1.0, layer_decay=1.0)
    config.optimizer.warmup_steps = 10
    config.train.update(steps=200, batch_size=4)
    return config
