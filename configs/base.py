"""Every config field and its default: `apam` on ResNet-101, with mmsegmentation's VOC settings.

`attnseg train --help` prints each field's comment. "Automatic" means that the value is computed
from the dataset, which requires `data.name="folder"` (see docs/configs.md).
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    """Return the default config, which is locked against new fields."""
    fields = {
        "seed": 0,  # The random seed for initialization, sampling, augmentation and dropout.
        "data": {
            "name": "voc",  # voc, vocsbd, cityscapes, camvid, demo, or folder for your own data.
            # The dataset's directory or archive. Empty: download VOC and SBD, or generate demo.
            "root": "",
            "train_split": "train",  # The split to train on.
            "val_split": "val",  # The split to validate on.
            "workers": 0,  # The number of data loading threads. 0: one per CPU core, up to 16.
            # The images' directory or glob pattern below the root, such as "*_sat.jpg". Empty:
            # detect it.
            "images": "",
            # The masks' directory or glob pattern below the root, or an annotation file. Empty:
            # detect it.
            "masks": "",
            # A class list file, or comma-separated entries such as "0=soil,255=crop". Empty:
            # detect the classes.
            "classes": "",
            # Additional mask values, #rrggbb colours or classes to ignore. "unknown" ignores every
            # value without a class, and "none" ignores only the listed values.
            "ignore": "",
            "threshold": 0,  # The grey level at which masks are binarized. 0: no binarization.
            "unpaired": "error",  # What to do with unlabelled images: error, skip or background.
            "empty_shapes": "error",  # What to do with annotations of zero area: error or skip.
            # Assigns directories or list files with other names to splits, such as "extra=val".
            "splits": "",
            "val_share": 0.2,  # The fraction of images to hold out, if there is no val split.
        },
        "augment": {
            # The height and width of a training crop. Smaller images are padded. Empty: automatic.
            "crop": (512, 512),
            "scale_range": (0.5, 2.0),  # The minimum and maximum factor of the random rescaling.
            "scale_choices": (),  # Factors to sample from, instead of scale_range. Empty: none.
            # Class-aware cropping: the fraction of crops that are positioned over a randomly chosen
            # class of the image. Classes with a small area are chosen more often.
            "rare_crops": 0.0,
            "flip": True,  # Flip crops horizontally with probability 0.5.
            "vertical_flip": False,  # Flip crops vertically with probability 0.5.
            "rotate90": False,  # Rotate crops by a random multiple of 90 degrees.
            # The maximum relative change of brightness, contrast and saturation.
            "colour_jitter": 0.25,
        },
        "model": {
            # apam, dafe, fcn, linear, psp, danet, dfn, deeplabv2, deeplabv3plus, denseaspp, sge,
            # mha, unet, segnet, or your own "module:Class".
            "head": "apam",
            # resnet18, resnet34, resnet50, resnet101, resnet152, dinov2s, dinov2b, dinov2l, or your
            # own "module:Class". unet and segnet have their own encoders.
            "backbone": "resnet101",
            "pretrained": True,  # Load pretrained backbone weights. False: initialize randomly.
            # The backbone's weights: a Hugging Face repository, or a safetensors or .pth file. The
            # default selects timm's ImageNet weights, or Meta's for DINOv2.
            "weights": "timm/{backbone}.tv_in1k",
            # A run directory or a bundle (an exported model) to fine-tune. It replaces
            # model.weights.
            "start_from": "",
            "output_stride": 0,  # The backbone's output stride: 8, 16 or 32. 0: the head's default.
            "deep_stem": False,  # Start a ResNet with three 3x3 convolutions instead of one 7x7.
            "multi_grid": (),  # The dilations of a ResNet's stage 4 blocks, such as (4, 8, 16).
            # Dilate the second convolution in ResNet-18 and -34 blocks. mmsegmentation does not.
            "dilate_second": True,
            # The number of image pixels that a DINOv2 patch spans. Lower is finer and slower.
            "patch_stride": 14,
            "scale": 1.0,  # The factor by which the model resizes its input. 0: automatic.
            # The parameters to freeze: nothing, backbone, batch_norm (of a ResNet) or lower_half
            # (of DINOv2).
            "frozen": "nothing",
            "rematerialise": False,  # Save memory with gradient checkpointing in the backbone.
            # The compute dtype: float32, bfloat16, or auto for bfloat16 on Ampere and later GPUs.
            "dtype": "auto",
            "backbone_options": {},  # The constructor arguments of a custom backbone class.
            "head_options": {},  # The constructor arguments of a custom head class.
            "apam": {
                "width": 512,  # The channels of the attention module.
                "bases": 9,  # The height and width of the pooled grid that is attended to.
                "pooling": "average",  # How that grid of bases is pooled: average or max.
                "gau": "F5",  # The variant of global attention upsampling (GAU): F1 to F6, or off.
                "fusion": "sum",  # How the GAU gate combines its two inputs: sum or concat.
                "low_stage": 2,  # The backbone stage that gives the low-level features: 1, 2 or 3.
                "decoder_width": 512,  # The channels of the decoder.
                "dropout": 0.1,  # The channel dropout rate before each classifier.
                "aux_weight": 0.4,  # The weight of the auxiliary loss on the attention output.
            },
            "dafe": {
                "width": 512,  # The channels of the decoder (the smooth network).
                "key_width": 64,  # The channels of the position attention's queries and keys.
                "scaled": True,  # Divide attention scores by sqrt(key_width). The paper does not.
                "add_low": True,  # Add a skip connection around the attention. The paper has none.
                "normalised": True,  # Add batch norm before each residual sum. The paper does not.
                # The channels per class of a residual block before each classifier. 0: no block.
                "classifier_expansion": 9,
                "border_width": 21,  # The channels of the border network.
                "aux_weight": 1.0,  # The weight of the auxiliary loss at each of stages 2 to 4.
                "border_weight": 0.5,  # The weight of each border focal loss. 0: no border network.
                "pyramid": True,  # Use pyramid pooling on stage 4. False: dfn's global pooling.
                # Use position attention in stages 1 and 2. False: dfn's channel attention.
                "position_attention": True,
            },
            "fcn": {
                "width": 512,  # The channels of the convolutions.
                "convs": 1,  # The number of 3x3 convolutions. mmsegmentation uses 2.
                # Convolve the concatenated input and output, as mmsegmentation's concat_input does.
                "join_input": False,
                "dropout": 0.1,  # The channel dropout rate before the classifier.
            },
            "linear": {
                "dropout": 0.0,  # The channel dropout rate before the classifier.
            },
            "psp": {
                "width": 512,  # The channels of the pyramid pooling module.
                "dropout": 0.1,  # The channel dropout rate before the classifier.
            },
            "danet": {
                "width": 512,  # The channels of each attention branch.
                "key_width": 64,  # The channels of the position attention's queries and keys.
                "branches": "both",  # The attention branches: both, pam (position), cam (channel).
                "dropout": 0.1,  # The channel dropout rate before each classifier.
                "aux_weight": 1.0,  # The weight of each branch's auxiliary loss, if there are two.
            },
            "dfn": {
                "width": 512,  # The channels of the decoder (the smooth network).
                "normalised": True,  # Add batch norm before each residual sum. The paper does not.
                # The channels per class of a residual block before each classifier. 0: no block.
                "classifier_expansion": 9,
                "border_width": 21,  # The channels of the border network.
                "aux_weight": 1.0,  # The weight of the auxiliary loss at each of stages 2 to 4.
                "border_weight": 0.1,  # The weight of each border focal loss. 0: no border network.
            },
            "deeplabv2": {
                "rates": (6, 12, 18, 24),  # The dilations of the parallel classifiers.
            },
            "deeplabv3plus": {
                "width": 256,  # The channels of ASPP and of the decoder.
                "low_width": 48,  # The channels of the projected low-level features.
                "rates": (6, 12, 18),  # The ASPP dilations. The paper doubles them at stride 8.
                "dropout": 0.1,  # The channel dropout rate before the classifier.
            },
            "denseaspp": {
                "width": 512,  # The channels inside each dilated block.
                "growth": 128,  # The output channels of each dilated block.
                "rates": (3, 6, 12, 18, 24),  # The dilation of each block.
                "dropout": 0.1,  # The channel dropout rate before the classifier.
            },
            "sge": {
                "width": 512,  # The channels of the spatial group-wise enhancement module.
                "groups": 64,  # The number of channel groups, each of which has one gate.
                "dropout": 0.1,  # The channel dropout rate before each classifier.
                "aux_weight": 0.4,  # The weight of the auxiliary loss on the attention output.
            },
            "mha": {
                "width": 512,  # The channels of the mixed high-order attention module.
                "order": 3,  # The highest polynomial degree of its gates.
                "dropout": 0.1,  # The channel dropout rate before each classifier.
                "aux_weight": 0.4,  # The weight of the auxiliary loss on the attention output.
            },
            "unet": {
                "width": 64,  # The channels of the first encoder level.
            },
            "segnet": {
                "width": 64,  # The channels of the first encoder level. VGG-16's weights need 64.
            },
        },
        "loss": {
            # The function that training minimizes: supervised, or your own "module:function".
            "objective": "supervised",
            "objective_options": {},  # The options of a custom objective.
            # Weight each class by its inverse pixel frequency to this power. 0: equal weights.
            "class_balance": 0.0,
            # The minimum fraction of pixels that online hard example mining (OHEM) keeps. 1: off.
            "hard_pixels": 1.0,
            "dice": 0.0,  # The weight of the Dice loss.
        },
        "optimizer": {
            "name": "sgd",  # sgd or adamw.
            "learning_rate": 0.01,  # The backbone's base learning rate.
            "head_multiplier": 1.0,  # The head's learning rate, relative to the backbone's.
            "layer_decay": 1.0,  # The layer-wise learning-rate decay per DINOv2 block. 1: none.
            "momentum": 0.9,  # SGD's momentum, or AdamW's beta1.
            # The weight decay. SGD applies it to all parameters, and AdamW only to kernels.
            "weight_decay": 5e-4,
            "warmup_steps": 0,  # The number of steps of linear learning-rate warm-up.
            "poly_power": 0.9,  # The learning rate decays as (1 - step / steps) ** poly_power.
        },
        "train": {
            "steps": 40_000,  # The number of optimizer steps. 0: automatic.
            # The training length if train.steps is 0: about effort * sqrt(steps per epoch) steps.
            "effort": 100,
            "batch_size": 16,  # The global batch size, over all devices.
            "accumulate": 1,  # The number of microbatches per step, for gradient accumulation.
            "log_every": 20,  # The logging interval, in steps.
            "checkpoint_every": 1_000,  # The checkpoint interval, in steps.
            "eval_every": 4_000,  # The validation interval, in steps. 0: automatic.
        },
        # These apply to validation during training, and are the defaults of `attnseg evaluate`.
        "eval": {
            "scales": (1.0,),  # The image scales for test-time augmentation (TTA).
            "flip": False,  # Add horizontal flips to the test-time augmentation.
            "window": (),  # The height and width of a sliding window. Empty: no sliding window.
            "overlap": 1 / 3,  # The fraction by which adjacent sliding windows overlap.
            "crop": 0,  # Resize the shorter edge to this, and evaluate the centre square. 0: off.
            # Images of more than 2 * tile ** 2 pixels are split into tiles with this maximum height
            # and width. 0: automatic.
            "tile": 1024,
            "batch_size": 0,  # The batch size per device. 0: chosen from the device and image size.
        },
    }
    return ConfigDict(fields).lock()
