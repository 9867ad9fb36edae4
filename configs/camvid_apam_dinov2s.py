"""A small `apam` on DINOv2-S for CamVid. Trains in under an hour on two CPU cores."""

from ml_collections import ConfigDict

from attnseg.configs import camvid_apam_r18


def get_config() -> ConfigDict:
    config = camvid_apam_r18.get_config()
    config.augment.update(crop=(200, 200), scale_range=(0.7, 1.4), rare_crops=0.5)
    config.model.update(backbone="dinov2s", patch_stride=10, output_stride=8, frozen="lower_half")
    config.model.apam.update(low_stage=1, decoder_width=64)
    config.loss.update(class_balance=0.2, hard_pixels=0.25, dice=1.0)
    config.optimizer.update(name="adamw", learning_rate=4e-5, head_multiplier=50.0)
    config.optimizer.update(layer_decay=0.85, weight_decay=0.05, warmup_steps=100)
    config.train.update(steps=2100, batch_size=6, eval_every=2100)
    return config
