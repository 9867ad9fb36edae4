from attnseg.runtime.hlo_counts import KernelLaunch, list_kernels

HLO = """HloModule step

%fused (a: f32[4]) -> f32[4] {
  %a = f32[4]{0} parameter(0)
  ROOT %inner = f32[4]{0} copy(%a)
}

%body (state: (f32[4])) -> (f32[4]) {
  %state = (f32[4]{0}) parameter(0)
  %item = f32[4]{0} get-tuple-element(%state), index=0
  %input_reduce_fusion = f32[4]{0} fusion(%item, %item), kind=kInput, calls=%fused
  ROOT %result = (f32[4]{0}) tuple(%input_reduce_fusion)
}

ENTRY %main (x: bf16[2,3], mask: pred[5]) -> (f32[4]) {
  %x = bf16[2,3]{1,0} parameter(0)
  %mask = pred[5]{0} parameter(1)
  %conv = (f32[4]{0}, u8[0]{0}) custom-call(%x, %mask), custom_call_target="__cudnn$convForward"
  ROOT %loop = (f32[4]{0}) while(%conv), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_list_kernels_sums_operand_bytes_and_repeats_loop_bodies():
    convolution = KernelLaunch("conv", "__cudnn$convForward", 16 + 12 + 5)
    assert list_kernels(HLO) == [
        convolution,
        *[KernelLaunch("input_reduce_fusion", "reduce", 32)] * 3,
    ]
