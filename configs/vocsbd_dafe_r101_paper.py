"""`dafe` on VOC 2012 + SBD, with the settings stated by Zhao, Yu and Rong 2020.

For reproducing the paper. Its learning rate is too low to train well, so prefer vocsbd_dafe_r101.
The paper evaluates on images that it trained on, whereas this recipe holds out the val split.

This recipe has not been trained to completion.
"""

from ml_collections import ConfigDict

from attnseg.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    scales = (0.5, 0.75, 1.0, 1.5, 1.75)
    config.data.update(name="vocsbd", train_split="train_aug")
    config.augment.update(scale_choices=scales, colour_jitter=0.0)
    config.model.head = "dafe"
    config.model.dafe.update(scaled=False, add_low=False, normalised=False)
    config.optimizer.update(learning_rate=1e-4, weight_decay=1e-4)
    # The paper states no schedule length, so this uses the 50 epochs of Chen, Zhao and Chen 2021.
    config.train.update(steps=50 * 10_582 // 4, batch_size=4, eval_every=25_000)
    config.eval.update(scales=scales, flip=True)
    return config
