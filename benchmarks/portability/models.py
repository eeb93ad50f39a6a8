"""Ordinary float32 models on finite inputs, for runtimes other than the newest ONNX Runtime."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn, randn

from benchmarks.case import Case

BATCH, LENGTH, IMAGE = {0: "b"}, {0: "b", 1: "s"}, {0: "b", 2: "h", 3: "w"}
TINY = {
    "vocab_size": 100,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "initializer_range": 0.2,
}


class Net(nn.Module):
    def __init__(self, function, layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def case(feed, shapes, function, *layers):
    """function(*inputs, *layers), traced on feed(0) and also run on feed(1)."""
    return Case(Net(function, layers), feed(0), [feed(1)], (shapes,))


def chain(feed, shape, *layers):
    return case(feed, (shape,), lambda x, net: net(x), nn.Sequential(*layers))


def square(k):
    return (randn(2 + k, 3, 32, 32),)


def image(k):
    return (randn(2 + k, 3, 32 + 8 * k, 24 + 8 * k),)


def rows(k):
    return (randn(2 + k, 32),)


def frames(k):
    return (randn(2 + k, 7, 32),)


def sequence(k):
    return (randn(2 + k, 7 + 4 * k, 32),)


def padding(k):
    mask = torch.ones(2 + k, 7 + 4 * k, dtype=torch.int64)
    mask[0, -3:] = 0
    return mask


def tokens(k):
    return torch.randint(1, 99, (2 + k, 7 + 4 * k)), padding(k)


def language(model, **options):
    def call(ids, mask, net):
        return net(input_ids=ids, attention_mask=mask, **options)[0]

    return case(tokens, (LENGTH, LENGTH), call, model)


def case_resnet_stem():
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return chain(image, IMAGE, *stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))


def case_lenet():
    first = nn.Conv2d(3, 10, 5), nn.MaxPool2d(2), nn.ReLU()
    second = nn.Conv2d(10, 20, 5), nn.MaxPool2d(2), nn.ReLU()
    return chain(square, BATCH, *first, *second, nn.Flatten(), nn.Linear(500, 10))


def case_pyramid_pooling():
    def model(x, before, after):
        levels = [F.silu(before(x))]
        for _ in range(3):
            levels.append(F.max_pool2d(levels[-1], 5, 1, 2))
        return after(torch.cat(levels, 1))

    return case(image, (IMAGE,), model, nn.Conv2d(3, 16, 1), nn.Conv2d(64, 16, 1))


def case_unet_block():
    def model(x, down, up):
        skip = F.interpolate(F.avg_pool2d(x, 2), scale_factor=2, mode="bilinear")
        return torch.cat([up(F.max_pool2d(F.leaky_relu(down(x)), 2)), skip], 1)

    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ConvTranspose2d(8, 4, 2, 2)
    return case(image, (IMAGE,), model, *layers)


def case_segmentation_head():
    def model(x, conv):
        return F.interpolate(conv(x), x.shape[-2:], mode="bilinear").argmax(1)

    return case(image, (IMAGE,), model, nn.Conv2d(3, 8, 3, 2))


def case_group_norm_silu():
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 4, 3)
    return chain(image, IMAGE, *layers)


def case_style_transfer():
    first = nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8, affine=True)
    return chain(image, IMAGE, *first, nn.PReLU(8), nn.PixelShuffle(2), nn.Tanh())


def case_bert():
    return language(transformers.BertModel(transformers.BertConfig(**TINY)))


def case_llama():
    config = transformers.LlamaConfig(**TINY, num_key_value_heads=2)
    return language(transformers.LlamaForCausalLM(config), use_cache=False)


def case_lstm():
    lstm = nn.LSTM(32, 16, 2, batch_first=True, bidirectional=True)
    return case(frames, (BATCH,), lambda x, net: net(x)[0][:, -1], lstm)


def case_gru():
    return case(frames, (BATCH,), lambda x, net: net(x)[0], nn.GRU(32, 16, batch_first=True))


def case_top_five_of_a_vocabulary():
    return case(rows, (BATCH,), lambda x, head: tuple(head(x).topk(5)), nn.Linear(32, 5000))


def case_best_class():
    return case(rows, (BATCH,), lambda x, head: tuple(head(x).max(-1)), nn.Linear(32, 100))


def case_nucleus():
    return case(rows, (BATCH,), lambda x: x.sort(-1, descending=True)[0].softmax(-1).cumsum(-1))


def case_mean_and_variance_normalization():
    def model(x):
        return (x - x.mean(1, keepdim=True)) / (x.std(1, keepdim=True) + 1e-5)

    return case(sequence, (LENGTH,), model)


def case_masked_mean_pooling():
    def model(x, mask):
        weight = mask[..., None].float()
        return F.normalize((x * weight).sum(1) / weight.sum(1).clamp(min=1e-9), dim=1)

    return case(lambda k: (*sequence(k), padding(k)), (LENGTH, LENGTH), model)


def case_point_net():
    def model(x, lift, head):
        return head(lift(x).relu().max(1).values)

    return case(sequence, (LENGTH,), model, nn.Linear(32, 16), nn.Linear(16, 4))


def case_text_cnn():
    def model(x, conv, head):
        return head(F.adaptive_max_pool1d(conv(x.transpose(1, 2)).tanh(), 1)[..., 0])

    return case(sequence, (LENGTH,), model, nn.Conv1d(32, 16, 3), nn.Linear(16, 4))


def case_waveform_encoder():
    layers = nn.Conv1d(7, 8, 3), nn.BatchNorm1d(8), nn.ELU(), nn.MaxPool1d(2), nn.GLU(1)
    return chain(frames, BATCH, *layers, nn.Softplus())


def case_channel_and_spatial_attention():
    def model(x, stem, squeeze, conv):
        x = F.hardswish(stem(x))
        x = x * squeeze(x.mean((2, 3), keepdim=True)).sigmoid()
        return x * conv(torch.cat([x.mean(1, True), x.amax(1, True)], 1)).sigmoid()

    layers = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1), nn.Conv2d(2, 1, 3, padding=1)
    return case(image, (IMAGE,), model, *layers)


def case_box_decoding():
    def model(x, head):
        centre, size, scores = head(x).split([2, 2, 6], -1)
        boxes = torch.cat([centre - size.exp(), centre + size.exp()], -1).clamp(0, 1)
        return boxes, torch.where(scores.sigmoid() > 0.5, scores, 0.0), scores.argmax(-1)

    return case(sequence, (LENGTH,), model, nn.Linear(32, 10))


def case_encoder_layer():
    def model(x, mask, layer):
        return layer(x, src_key_padding_mask=mask == 0)

    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return case(
        lambda k: (*frames(k), padding(0)[:1].repeat(2 + k, 1)), (BATCH, BATCH), model, layer
    )


def case_gpt2():
    sizes = {"vocab_size": 100, "n_embd": 32, "n_layer": 1, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return language(transformers.GPT2LMHeadModel(config), use_cache=False)


def case_roberta():
    return language(transformers.RobertaModel(transformers.RobertaConfig(**TINY)))


def case_statistics_pooling():
    def model(x, head):
        return head(torch.cat([x.mean(1), x.var(1), x.logsumexp(1)], -1)).log_softmax(-1)

    return case(sequence, (LENGTH,), model, nn.Linear(96, 4))


def case_running_mean():
    return case(sequence, (LENGTH,), lambda x: x.cumsum(1) / torch.ones_like(x).cumsum(1))


def case_message_passing():
    def model(x, edges, layer):
        return torch.zeros_like(x).index_add(0, edges[1], layer(x)[edges[0]])

    def feed(k):
        return randn(6 + k, 32), torch.randint(6, (2, 11 + 3 * k))

    return case(feed, ({0: "n"}, {1: "e"}), model, nn.Linear(32, 32))


MODELS = {
    name.removeprefix("case_"): build
    for name, build in list(globals().items())
    if name.startswith("case_")
}
