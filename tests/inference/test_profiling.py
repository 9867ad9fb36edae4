import pytest

from attnseg.inference.profiling import count_model_costs
from attnseg.models.factory import build_model

POSITION_COUNT = 64 * 64  # A 512x512 image at stride 8.


def count_costs(head, backbone="resnet101"):
    return count_model_costs(build_model(head=head, backbone=backbone, num_classes=21), 512, 512)


@pytest.mark.parametrize(
    ("head", "gmacs", "million_parameters", "attention_macs"),
    [
        ("fcn", 216.0, 54.0, 0),
        ("psp", 254.7, 67.6, 0),
        ("danet", 275.4, 68.5, POSITION_COUNT**2 * (64 + 512) + 2 * POSITION_COUNT * 512**2),
        # The paper reports 67.7 M parameters, which its architecture does not have.
        ("apam", 228.8, 57.7, 2 * POSITION_COUNT * 81 * 512),
    ],
)
def test_costs_match_table_4_of_the_apam_paper(head, gmacs, million_parameters, attention_macs):
    counts = count_costs(head)
    assert counts.conv_macs / 1e9 == pytest.approx(gmacs, abs=0.15)
    assert counts.table4_parameters / 1e6 == pytest.approx(million_parameters, abs=0.1)
    assert counts.macs - counts.conv_macs == attention_macs
    assert counts.table4_parameters - counts.prediction_parameters == 2_049_000
    auxiliary_count = {"danet": 2, "apam": 1}.get(head, 0)
    assert counts.parameters - counts.prediction_parameters == auxiliary_count * 513 * 21


@pytest.mark.parametrize(
    ("head", "gmacs", "million_parameters"),
    [("unet", 261.7, 34.53), ("segnet", 163.1, 29.46), ("deeplabv2", 183.6, 46.1)],
)
def test_baseline_costs_match_the_standard_architectures(head, gmacs, million_parameters):
    counts = count_costs(head)
    assert counts.conv_macs / 1e9 == pytest.approx(gmacs, abs=0.05)
    assert counts.table4_parameters / 1e6 == pytest.approx(million_parameters, abs=0.02)


def test_dafe_attention_macs_sum_the_products_of_both_blocks():
    counts = count_costs("dafe", "resnet18")
    assert counts.macs - counts.conv_macs == ((128 * 128) ** 2 + (64 * 64) ** 2) * (64 + 512)
