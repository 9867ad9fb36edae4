"""A short CamVid schedule with small heads, for `attnseg table` on two CPU cores."""

from ml_collections import ConfigDict

from attnseg.configs import camvid_apam_r18


def get_config() -> ConfigDict:
    config = camvid_apam_r18.get_config()
    config.augment.crop = (192, 192)
    config.loss.class_balance = 0.4
    config.train.update(steps=300, checkpoint_every=300, eval_every=300)

    model = config.model
    for head in ("fcn", "psp", "danet", "deeplabv3plus", "denseaspp", "sge", "mha"):
        model[head].width = model.apam.width
    for head in ("dfn", "dafe"):
        model[head].update(width=64, classifier_expansion=0, border_width=8, aux_weight=0.4)
    model.danet.key_width = 16
    model.dafe.key_width = 16
    # These dilations are small enough for the crop.
    model.denseaspp.update(growth=32, rates=(1, 2, 3, 4, 5))
    model.deeplabv2.rates = (1, 2, 3, 4)
    model.deeplabv3plus.rates = (2, 4, 6)
    model.sge.groups = 16  # Each group has eight channels, as at the default width.
    model.unet.width = 16  # segnet keeps the width that VGG-16's weights need.
    return config
