"""`apam` on VOC 2012, with the settings stated by Chen, Zhao and Chen 2021.

For reproducing the paper. Its learning rate is too low to train well, so prefer voc_apam_r101.

This recipe has not been trained to completion.
"""

from ml_collections import ConfigDict

from attnseg.configs import voc_apam_r101


def get_config() -> ConfigDict:
    config = voc_apam_r101.get_config()
    config.augment.colour_jitter = 0.0
    # The paper follows DANet's settings, which include this head multiplier.
    config.optimizer.update(learning_rate=1e-4, weight_decay=1e-4, head_multiplier=10.0)
    config.train.update(steps=50 * 1464 // 8, batch_size=8)  # 50 epochs.
    config.eval.crop = 512
    return config
