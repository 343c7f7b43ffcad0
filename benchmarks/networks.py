"""The PyTorch networks behind the exported models. Importing this takes seconds, so only an export does it."""

import io
from collections.abc import Callable, Sequence

import torch
import transformers
from torch import Tensor, nn

from benchmarks import inputs
from benchmarks.inputs import GPT2_CACHE, Inputs

OPSET = 18

Axes = dict[int, str]

_BATCH = {0: "batch"}
_TOKENS = {0: "batch", 1: "length"}
_SOURCE = {0: "batch", 1: "source_length"}


class Network(nn.Module):
    """A model behind the flat interface that ONNX needs: named tensors in, named tensors out.

    No symbolic axis of `example` may have size 0 or 1, which an exporter would take for a constant.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Inputs,
        input_axes: Sequence[Axes],
        output_axes: dict[str, Axes],
        call: Callable[..., Sequence[Tensor]] | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.example = example
        self.input_axes = dict(zip(example, input_axes, strict=True))
        self.output_axes = output_axes
        self.call = call
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if self.call:
            return tuple(self.call(self.model, *tensors))
        outputs = self.model(**dict(zip(self.example, tensors, strict=True)))
        return tuple(outputs[name] for name in self.output_axes)

    def to_onnx(self, *, dynamo: bool, symbolic: bool) -> bytes:
        """Without `symbolic`, the file takes a batch of one."""
        tensors = tuple(torch.from_numpy(array if symbolic else array[:1]) for array in self.example.values())
        options = {"input_names": list(self.example), "output_names": list(self.output_axes), "opset_version": OPSET}
        with torch.no_grad():
            if dynamo:
                shapes = (tuple(self.input_axes.values()),) if symbolic else None
                program = torch.onnx.export(self, tensors, dynamo=True, dynamic_shapes=shapes, verbose=False, **options)
                return program.model_proto.SerializeToString()
            file = io.BytesIO()
            axes = self.input_axes | self.output_axes if symbolic else None
            torch.onnx.export(self, tensors, file, dynamo=False, dynamic_axes=axes, **options)
            return file.getvalue()


def resnet18() -> Network:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    return _classifier(_untrained(config))


def mobilenetv2() -> Network:
    return _classifier(_untrained(transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)))


def convnext() -> Network:
    """Depthwise kernels of 7 by 7, and layer norms between them."""
    config = transformers.ConvNextConfig(
        hidden_sizes=[48, 96, 192, 384], depths=[2, 2, 6, 2], layer_scale_init_value=0.5, num_labels=1000
    )
    return _classifier(_untrained(config))


def efficientnet() -> Network:
    """B0: squeeze-and-excite, SiLU, and depthwise kernels of 5 by 5."""
    config = transformers.EfficientNetConfig(
        width_coefficient=1.0, depth_coefficient=1.0, image_size=224, hidden_dim=1280, num_labels=1000
    )
    model = _untrained(config)
    model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)  # OpenVINO refuses its window, which is larger than the picture
    return _classifier(model)


def regnet() -> Network:
    """Y-400MF: convolutions in groups of 8 channels."""
    config = transformers.RegNetConfig(
        hidden_sizes=[48, 104, 208, 440], depths=[1, 3, 6, 6], groups_width=8, num_labels=1000
    )
    return _classifier(_untrained(config))


def unet() -> Network:
    """Odd channel counts, and a picture of any size."""

    def layers(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.Conv2d(outputs, outputs, 3, padding=1), nn.ReLU()
        )

    def segment(model: nn.ModuleList, x: Tensor) -> list[Tensor]:
        fine = model[0](x)
        middle = model[1](nn.functional.max_pool2d(fine, 2))
        coarse = model[2](nn.functional.max_pool2d(middle, 2))
        middle = model[4](torch.cat([middle, model[3](coarse)], 1))
        return [model[6](model[5](torch.cat([fine, nn.functional.interpolate(middle, scale_factor=2.0)], 1)))]

    torch.manual_seed(0)
    down, up = [layers(3, 19), layers(19, 37), layers(37, 75)], nn.ConvTranspose2d(75, 37, 2, 2)
    model = nn.ModuleList([*down, up, layers(74, 37), layers(56, 19), nn.Conv2d(19, 5, 1)])
    axes = {0: "batch", 2: "height", 3: "width"}
    return Network(model, inputs.pictures(2, 32, 48), [axes], {"classes": axes}, segment)


def wav2vec2() -> Network:
    """Strided and grouped 1-D convolutions, then two transformer layers."""
    torch.manual_seed(0)
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(num_hidden_layers=2))
    return Network(model, inputs.sound(2, 4000), [_TOKENS], {"last_hidden_state": {0: "batch", 1: "frames"}})


def distilbert() -> Network:
    model = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    return Network(model, inputs.sentences(2, 5), [_TOKENS, _TOKENS], {"last_hidden_state": _TOKENS})


def resnet50() -> Network:
    return _classifier(transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"))


def vit() -> Network:
    return _classifier(transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"))


def detr() -> Network:
    # The checkpoint's backbone is timm's ResNet-50. Loading it into transformers' own spares timm and torchvision.
    config = transformers.DetrConfig.from_pretrained("facebook/detr-resnet-50")
    config.backbone_config = transformers.ResNetConfig(out_indices=[1, 2, 3, 4])
    renames = {r"model\.conv1\.": "model.embedder.embedder.convolution."}
    renames[r"model\.bn1\."] = "model.embedder.embedder.normalization."
    renames |= {rf"\.layer{stage + 1}\.": f".encoder.stages.{stage}.layers." for stage in range(4)}
    renames |= {rf"\.conv{step + 1}\.": f".layer.{step}.convolution." for step in range(3)}
    renames |= {rf"\.bn{step + 1}\.": f".layer.{step}.normalization." for step in range(3)}
    renames |= {r"\.downsample\.0\.": ".shortcut.convolution.", r"\.downsample\.1\.": ".shortcut.normalization."}
    model, report = transformers.DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", config=config, key_mapping=renames, output_loading_info=True
    )
    if report["missing_keys"]:
        raise RuntimeError(f"DETR's checkpoint gave no values for {sorted(report['missing_keys'])}")
    picture_axes = {0: "batch", 2: "height", 3: "width"}
    return Network(model, inputs.pictures(2, 96, 160), [picture_axes], {"logits": _BATCH, "pred_boxes": _BATCH})


def distilgpt2() -> Network:
    def step(model: nn.Module, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> list[Tensor]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return [logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]

    return Network(
        transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2"),
        inputs.gpt2(2, 3, 5),
        [_TOKENS, {0: "batch", 1: "total_length"}, _TOKENS, *({0: "batch", 2: "past_length"} for _ in GPT2_CACHE)],
        {"logits": _TOKENS} | {f"present.{name}": {0: "batch", 2: "total_length"} for name in GPT2_CACHE},
        step,
    )


def t5_encoder() -> Network:
    model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
    return Network(model, inputs.t5_encoder(2, 5), [_TOKENS, _TOKENS], {"last_hidden_state": _TOKENS})


def t5_decoder() -> Network:
    def decode(model: nn.Module, ids: Tensor, source: Tensor, mask: Tensor) -> list[Tensor]:
        return [model(decoder_input_ids=ids, encoder_outputs=(source,), attention_mask=mask, use_cache=False).logits]

    model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    return Network(model, inputs.t5_decoder(2, 3, 5), [_TOKENS, _SOURCE, _SOURCE], {"logits": _TOKENS}, decode)


def whisper_encoder() -> Network:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return Network(model, inputs.whisper_encoder(2), [_BATCH], {"last_hidden_state": _BATCH})


def whisper_decoder() -> Network:
    def decode(model: nn.Module, ids: Tensor, source: Tensor) -> list[Tensor]:
        return [model(decoder_input_ids=ids, encoder_outputs=(source,), use_cache=False).logits]

    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    return Network(model, inputs.whisper_decoder(2, 3, 5), [_TOKENS, _SOURCE], {"logits": _TOKENS}, decode)


def _classifier(model: nn.Module) -> Network:
    return Network(model, inputs.pictures(2), [_BATCH], {"logits": _BATCH})


def _untrained(config: transformers.PreTrainedConfig) -> nn.Module:
    """Seeded weights, with the batch-norm statistics of one batch. Without those the outputs vanish."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_config(config).train()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model(torch.from_numpy(inputs.pictures(8)["pixel_values"]))
    return model
