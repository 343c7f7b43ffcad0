"""A test file as torch_npu's users write them. `test_torch_npu.py` runs it, and expects its one failure."""

import numpy as np
import torch
import torch_npu
from torch_npu.testing.common_distributed import skipIfUnsupportMultiNPU
from torch_npu.testing.common_utils import SupportedDevices, create_common_tensor
from torch_npu.testing.decorator import Dtypes, Formats, instantiate_tests
from torch_npu.testing.testcase import TestCase, run_tests

torch.npu.set_compile_mode(jit_compile=False)


@instantiate_tests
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
        with self.assertRaisesRegex(AttributeError, "does not provide torch_npu.npu_mm_all_reduce_base"):
            torch_npu.npu_mm_all_reduce_base()
        with self.assertRaisesRegex(NotImplementedError, "option dst_type_max"):
            torch_npu.npu_dynamic_quant(torch.ones(2, 2).npu(), dst_type_max=3.0)
        with self.assertRaisesRegex(NotImplementedError, "only on an NPU"):
            torch_npu.npu_dynamic_quant(torch.ones(2, 2).npu(), dst_type=290)
        with self.assertRaisesRegex(RuntimeError, "half or interleave"):
            torch_npu.npu_rotary_mul(*[torch.ones(2)] * 3, "quarter")

    @Dtypes(torch.float16, torch.float32)
    @Formats(0, 29)
    def test_each_type_and_format(self, device, dtype, npu_format):
        x = torch_npu.npu_format_cast(torch.ones(2, dtype=dtype, device=device), npu_format)
        self.assertRtolEqual(torch.ops.npu.npu_silu(x), torch.nn.functional.silu(x.cpu()))

    @skipIfUnsupportMultiNPU(2)
    def test_that_needs_two_devices(self):
        torch.ones(1, device="npu:1")

    def test_amp(self):
        layer, scaler = torch.nn.Linear(2, 2).npu(), torch.npu.amp.GradScaler(dynamic=False, init_scale=4)
        with torch_npu.npu.amp.autocast():
            y = layer(torch.ones(1, 2).npu())
        scaler.scale(y.sum()).backward()
        self.assertEqual((y.dtype, layer.bias.grad), (torch.float16, [4, 4]))

    def test_transformers_imports(self):
        from transformers import BertModel, is_torch_npu_available

        self.assertTrue(is_torch_npu_available() and issubclass(BertModel, torch.nn.Module))

    def test_z_cuda_becomes_the_device(self):
        from torch_npu.contrib import transfer_to_npu  # noqa: F401

        layer, x = torch.nn.Linear(2, 2).cuda(), torch.zeros(1, 2, device=torch.device("cuda:0"))
        with torch.autocast("cuda", torch.bfloat16):
            y = layer(x + torch.ones(2).to("cuda") + torch.randn(2, device="cuda", generator=torch.Generator("cuda")))
        torch.cuda.synchronize("cuda:0")
        self.assertEqual(
            (y.device.type, y.dtype, y.is_cuda, torch.cuda.is_available()), ("npu", torch.bfloat16, True, True)
        )

    @SupportedDevices(["Ascend910B"])
    def test_that_is_wrong(self):
        self.assertRtolEqual(torch.ones(2).npu(), torch.zeros(2))


if __name__ == "__main__":
    run_tests()
