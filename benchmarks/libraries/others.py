"""Small configurations of models from timm, diffusers, kornia, PyG, MONAI and others."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")

import diffusers
import kornia
import monai.networks.nets as monai
import segmentation_models_pytorch as smp
import timm
import torch
import torch_geometric.nn as pyg
import transformers
import ultralytics
from torch import nn, rand, randint, randn
from torchvision.transforms import v2

from benchmarks.case import Case
from benchmarks.libraries.building import case, images

_SMALL_IMAGES = [(1, 24, 32), (2, 33, 20)]
_SEQUENCES = [(1, 7), (3, 12), (2, 1)]


def _timm(name: str, size: int | None = None, **options: Any) -> Case:
    sizes = [(1, size, size), (2, size, size)] if size else [(1, 64, 96), (2, 128, 64), (1, 75, 83)]
    return case(timm.create_model(name, **options), images, sizes)


def _yolo(name: str) -> Case:
    model = ultralytics.YOLO(name).model
    head = model.model[-1]
    head.export, head.dynamic, head.format = True, True, "onnx"
    return case(model)


def _graph(model: Any, call: Callable[..., Any] = lambda m, x, edges, batch: m(x, edges)) -> Case:
    def feed(nodes: int, edges: int, graphs: int) -> tuple[torch.Tensor, ...]:
        return randn(nodes, 6), randint(nodes, (2, edges)), torch.arange(nodes) * graphs // nodes

    return case(model, feed, [(10, 30, 1), (17, 21, 3)], call)


def _volumes(model: Any) -> Case:
    return case(
        model, lambda *size: (rand(size[0], 1, *size[1:]),), [(1, 16, 16, 32), (2, 32, 16, 16)]
    )


def _filter(function: Callable[..., Any]) -> Case:
    return case(None, images, _SMALL_IMAGES, lambda _, x: function(x))


def _denoiser(model: Any, call: Callable[..., Any], sizes: Any) -> Case:
    def feed(batch: int, *size: int) -> tuple[torch.Tensor, ...]:
        return randn(batch, 4, *size), randint(1000, (batch,)), randn(batch, 5, 8)

    return case(model, feed, sizes, call)


def _language(architecture: str, **settings: Any) -> Case:
    small = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(architecture, **small, **settings)
    model = transformers.AutoModel.from_config(config)
    return case(model, _tokens, _SEQUENCES, lambda m, ids: m(ids, use_cache=False)[0])


def _tokens(batch: int, length: int) -> tuple[torch.Tensor]:
    return (randint(32, (batch, length)),)


def _features(batch: int, length: int) -> tuple[torch.Tensor]:
    return (randn(batch, length, 8),)


def _scheduler(kind: Any) -> Case:
    scheduler = kind()

    def feed(batch: int, size: int) -> tuple[torch.Tensor, ...]:
        return randn(batch, 4, size), randn(batch, 4, size), randint(1000, (batch,))

    return case(None, feed, [(1, 8), (3, 5)], lambda _, *args: scheduler.add_noise(*args))


_UNET = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
_TIMM = {
    "resnet10t": {},
    "mobilenetv4_conv_small": {},
    "tf_mobilenetv3_small_075": {},
    "ghostnet_050": {},
    "test_nfnet": {},
    "edgenext_xx_small": {},
    "mobilevit_xxs": {},
    "pvt_v2_b0": {},
    "efficientvit_b0": {},
    "xcit_nano_12_p16_224": {"depth": 1},
    "eva02_tiny_patch14_224": {"depth": 1, "dynamic_img_size": True, "dynamic_img_pad": True},
    "swinv2_tiny_window8_256": {"depths": (2, 2), "num_heads": (3, 6), "strict_img_size": False},
    "davit_tiny": {"depths": (1, 1, 1, 1)},
    "levit_128s": {"size": 224},
    "coatnet_pico_rw_224": {"size": 224},
    "beit_base_patch16_224": {"size": 224, "depth": 1},
}
MODELS: dict[str, Callable[[], Case]] = {
    **{f"timm.{name}": functools.partial(_timm, name, **x) for name, x in _TIMM.items()},
    "ultralytics.yolov8n-seg": lambda: _yolo("yolov8n-seg.yaml"),
    "ultralytics.yolo11n-pose": lambda: _yolo("yolo11n-pose.yaml"),
    "smp.unet": lambda: case(smp.Unet("resnet18", encoder_weights=None)),
    "smp.fpn": lambda: case(smp.FPN("resnet18", encoder_weights=None)),
    "smp.deeplabv3plus": lambda: case(smp.DeepLabV3Plus("resnet18", encoder_weights=None)),
    "smp.segformer": lambda: case(smp.Segformer("mit_b0", encoder_weights=None)),
    "diffusers.unet2d": lambda: _denoiser(
        diffusers.UNet2DModel(
            in_channels=4,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            **_UNET,
        ),
        lambda m, x, t, text: m(x, t).sample + text.mean(),
        [(1, 8, 12), (2, 16, 6)],
    ),
    "diffusers.unet3d": lambda: _denoiser(
        diffusers.UNet3DConditionModel(
            down_block_types=("CrossAttnDownBlock3D", "DownBlock3D"),
            up_block_types=("UpBlock3D", "CrossAttnUpBlock3D"),
            cross_attention_dim=8,
            attention_head_dim=4,
            **_UNET,
        ),
        lambda m, x, t, text: m(x, t, text).sample,
        [(1, 2, 8, 12), (2, 3, 9, 6)],
    ),
    "diffusers.dit": lambda: _denoiser(
        diffusers.DiTTransformer2DModel(2, 4, 4, num_layers=1, sample_size=8),
        lambda m, x, t, text: m(x, t, t % 10).sample + text.mean(),
        [(1, 8, 8), (2, 12, 12)],
    ),
    "diffusers.sd3": lambda: _denoiser(
        diffusers.SD3Transformer2DModel(8, 2, 4, 1, 4, 2, 8, 8, 8, 4, 16),
        lambda m, x, t, text: m(x, text, text[:, 0], t).sample,
        [(1, 8, 8), (2, 12, 6)],
    ),
    "diffusers.vq": lambda: case(diffusers.VQModel(**_UNET | {"block_out_channels": (8,)})),
    "diffusers.ddpm_add_noise": lambda: _scheduler(diffusers.DDPMScheduler),
    "kornia.median_blur": lambda: _filter(lambda x: kornia.filters.median_blur(x, 3)),
    "kornia.bilateral": lambda: _filter(lambda x: kornia.filters.bilateral_blur(x, 3, 0.1, (1, 1))),
    "kornia.lab": lambda: _filter(lambda x: kornia.color.rgb_to_lab(x)),
    "kornia.resize": lambda: _filter(lambda x: kornia.geometry.resize(x, 12, antialias=True)),
    "kornia.rotate": lambda: _filter(lambda x: kornia.geometry.rotate(x, 90 * x[:, 0, 0, 0])),
    "kornia.pyramid": lambda: _filter(lambda x: kornia.geometry.build_pyramid(x, 3)),
    "kornia.opening": lambda: _filter(lambda x: kornia.morphology.opening(x, torch.ones(3, 3))),
    "kornia.equalize": lambda: _filter(kornia.enhance.equalize),
    "kornia.ssim": lambda: _filter(lambda x: kornia.metrics.ssim(x, x.flip(3), 5)),
    "transforms.rotate": lambda: _filter(
        lambda x: v2.functional.rotate(x, 30, v2.InterpolationMode.BILINEAR)
    ),
    "transforms.crop": lambda: _filter(v2.Compose([v2.CenterCrop(28), v2.Pad(2), v2.Grayscale()])),
    "pyg.sage": lambda: _graph(pyg.GraphSAGE(6, 8, 2)),
    "pyg.gin_pooled": lambda: _graph(
        pyg.GIN(6, 8, 2), lambda m, x, edges, batch: pyg.global_mean_pool(m(x, edges), batch)
    ),
    "pyg.transformer": lambda: _graph(pyg.TransformerConv(6, 4, heads=2)),
    "pyg.cheb": lambda: _graph(pyg.ChebConv(6, 4, 3)),
    "pyg.topk_pooling": lambda: _graph(
        pyg.TopKPooling(6), lambda m, x, edges, batch: m(x, edges, batch=batch)[:2]
    ),
    "pyg.set2set": lambda: _graph(pyg.Set2Set(6, 2), lambda m, x, edges, batch: m(x, batch)),
    "monai.basic_unet": lambda: case(
        monai.BasicUNet(2, 3, 2, (4,) * 6), sizes=[(1, 32, 48), (2, 41, 35)]
    ),
    "monai.segresnet": lambda: _volumes(monai.SegResNet(3, 8, 1, 2)),
    "monai.attention_unet": lambda: _volumes(monai.AttentionUnet(3, 1, 2, (4, 8), (2, 2))),
    "monai.swin_unetr": lambda: case(monai.SwinUNETR(3, 2, feature_size=12, spatial_dims=2)),
    "transformers.mamba": lambda: _language("mamba", state_size=4),
    "transformers.rwkv": lambda: _language("rwkv"),
    "torch.lstm_tagger": lambda: case(nn.LSTM(8, 4, 2, batch_first=True), _features, _SEQUENCES),
    "torch.adaptive_softmax": lambda: case(
        nn.AdaptiveLogSoftmaxWithLoss(8, 20, [4, 10], div_value=2),
        _features,
        _SEQUENCES,
        lambda m, x: m.predict(x.flatten(0, 1)),
    ),
}
