"""A test file as torch_npu's users write them. `test_torch_npu.py` runs it, and expects its one failure."""

import numpy as np
import torch
import torch_npu
from torch_npu.testing.common_utils import SupportedDevices, create_common_tensor
from torch_npu.testing.testcase import TestCase, run_tests

torch.npu.set_compile_mode(jit_compile=False)


class Names(TestCase):
    def test_the_device(self):
        on_cpu, on_device = create_common_tensor([np.float16, 29, (2, 3)], -1, 1)
        self.assertEqual((on_device.device, on_device.dtype), (torch.device("npu:0"), torch.float16))
        self.assertRtolEqual(torch_npu.npu_format_cast(on_device, 2), on_cpu.npu())
        self.assertEqual(torch_npu.npu.device_count(), torch.npu.device_count())
        self.assertNotIn("Ascend", torch.npu.get_device_name(0))

    def test_arguments_and_results_are_in_its_order(self):
        x, ones = torch.tensor([[1.0, 3.0]]).npu(), torch.ones(2).npu()
        found = torch_npu.npu_deep_norm(x, x, ones, ones, alpha=1, epsilon=0)
        self.assertEqual(found, ([[4]], [[0.5]], [[0, 2]]))
        self.assertEqual(torch_npu.npu_rotary_mul(x, r1=ones, r2=ones, rotary_mode="interleave"), [[-2, 4]])
        self.assertEqual(torch_npu.npu_dynamic_quant(x, smooth_scales=ones), ([[42, 127]], [3 / 127]))

    def test_what_is_not_provided_says_so(self):
        with self.assertRaisesRegex(AttributeError, "does not provide torch_npu.npu_fusion_attention"):
            torch_npu.npu_fusion_attention()
        with self.assertRaisesRegex(RuntimeError, "'half' or 'interleave'"):
            torch_npu.npu_rotary_mul(*[torch.ones(2)] * 3, "quarter")

    @SupportedDevices(["Ascend910B"])
    def test_that_is_wrong(self):
        self.assertRtolEqual(torch.ones(2).npu(), torch.zeros(2))


if __name__ == "__main__":
    run_tests()
