"""Your own dataset, also fine-tuning the upper half of DINOv2-S. For a GPU, or an hour on CPU."""

from ml_collections import ConfigDict

from attnseg.configs import camvid_apam_dinov2s, folder


def get_config() -> ConfigDict:
    config = folder.get_config()
    camvid = camvid_apam_dinov2s.get_config()
    config.model.update(patch_stride=camvid.model.patch_stride, frozen=camvid.model.frozen)
    config.update(loss=camvid.loss, optimizer=camvid.optimizer)
    config.train.update(batch_size=8, effort=200)
    return config
