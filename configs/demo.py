"""A small `apam` trained from scratch on synthetic shapes. Needs no download."""

from ml_collections import ConfigDict

from attnseg.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.data.name = "demo"
    config.augment.update(crop=(96, 96), scale_range=(0.8, 1.1), colour_jitter=0.0)
    config.model.update(backbone="resnet18", pretrained=False, output_stride=32)
    config.model.apam.update(width=64, bases=3, low_stage=1, decoder_width=32, dropout=0.0)
    config.optimizer.update(learning_rate=0.03, head_multiplier=3.0)
    config.train.update(steps=500, batch_size=8, log_every=50, checkpoint_every=250)

    # Small versions of the other heads. Those without a decoder also need model.output_stride=8.
    model = config.model
    for head in ("fcn", "psp", "danet", "denseaspp", "sge", "mha"):
        model[head].update(width=64, dropout=0.0)
    for head in ("dfn", "dafe"):
        model[head].update(width=32, classifier_expansion=0, border_width=8)
    model.deeplabv3plus.update(width=32, low_width=16, dropout=0.0)
    model.danet.key_width = 8
    model.dafe.key_width = 8
    model.sge.groups = 8
    model.denseaspp.growth = 16
    # With larger dilations, the outer kernel weights would read only padding.
    for head in ("deeplabv2", "deeplabv3plus", "denseaspp"):
        model[head].rates = (1, 2, 3)
    model.unet.width = 8
    model.segnet.width = 8
    return config
