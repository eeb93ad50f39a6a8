"""Code that fills tensors piece by piece, or loops, at sizes where the time counts."""

import torch
import torch.nn.functional as F
from torch import nn, randn

from benchmarks.case import Case

DYN = torch.export.Dim.DYNAMIC


def case(model, *args, dynamic=None):
    return Case(model, args, (), dynamic and (dynamic,), rtol=1e-3, atol=1e-3)


def case_cost_volume():
    """A stereo network shifts one image against the other."""

    def model(left, right):
        b, c, h, w = left.shape
        volume = left.new_zeros(b, 2 * c, 24, h, w)
        for d in range(24):
            volume[:, :c, d, :, d:] = left[..., d:]
            volume[:, c:, d, :, d:] = right[..., : w - d]
        return volume

    return case(model, randn(1, 16, 48, 96), randn(1, 16, 48, 96))


def case_outputs_written_step_by_step():
    def model(x):
        out, h = torch.zeros_like(x), torch.zeros_like(x[0])
        for t in range(x.shape[0]):
            h = (0.9 * h + x[t]).tanh()
            out[t] = h
        return out

    return case(model, randn(2000, 512), dynamic=({0: DYN},))


def case_outputs_joined_step_by_step():
    def model(x):
        out = x[:, :1]
        for t in range(1, x.shape[1]):
            out = torch.cat([out, (0.5 * out[:, -1:] + x[:, t : t + 1]).tanh()], 1)
        return out

    return case(model, randn(2, 400, 128), dynamic=({1: DYN},))


def case_boxes_decoded_in_place():
    def model(raw, grid):
        y = raw.sigmoid()
        y[..., 0:2] = (y[..., 0:2] * 2 - 0.5 + grid) * 8
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * 30
        y[..., 5:] *= y[..., 4:5]
        return y

    return case(model, randn(1, 3, 80, 80, 85), randn(80, 80, 2), dynamic=({0: DYN}, None))


def case_frames_shifted_by_channel():
    """A video network moves an eighth of the channels a frame forward, and an eighth back."""

    def model(x):
        out, fold = torch.zeros_like(x), x.shape[2] // 8
        out[:, :-1, :fold] = x[:, 1:, :fold]
        out[:, 1:, fold : 2 * fold] = x[:, :-1, fold : 2 * fold]
        out[:, :, 2 * fold :] = x[:, :, 2 * fold :]
        return out

    return case(model, randn(1, 8, 128, 28, 28), dynamic=({0: DYN},))


def case_tiles_blended():
    """Overlapping tiles of a large image are added up and averaged."""

    def model(image):
        total, count = torch.zeros_like(image), torch.zeros_like(image[:, :1])
        for top in range(0, 385, 96):
            for left in range(0, 385, 96):
                tile = ..., slice(top, top + 128), slice(left, left + 128)
                total[tile] += image[tile].tanh()
                count[tile] += 1
        return total / count

    return case(model, randn(1, 4, 512, 512))


def case_positions_interleaved():
    def model(x):
        angles = torch.arange(x.shape[1])[:, None] * torch.logspace(0, -4, 256)
        table = torch.zeros(x.shape[1], 512)
        table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
        return x + table

    return case(model, randn(1, 512, 512), dynamic=({1: DYN},))


def case_colours_by_masks():
    def model(x):
        y = x.clone()
        dark = x < 0.3
        y[dark] = x[dark] / 12.92
        y[~dark] = ((x[~dark] + 0.055) / 1.055) ** 2.4
        return y

    return case(model, torch.rand(1, 3, 384, 384), dynamic=({2: DYN, 3: DYN},))


def case_selective_scan():
    """A state-space layer's plain loop over time."""

    def model(u, delta, b, c):
        decay = (-delta[..., None] * torch.arange(1, 17)).exp()
        pushed = delta[..., None] * b[:, :, None] * u[..., None]
        state, ys = torch.zeros_like(decay[:, 0]), []
        for t in range(u.shape[1]):
            state = decay[:, t] * state + pushed[:, t]
            ys.append(torch.einsum("bdn,bn->bd", state, c[:, t]))
        return torch.stack(ys, 1)

    args = randn(1, 256, 384), torch.rand(1, 256, 384), randn(1, 256, 16), randn(1, 256, 16)
    return case(model, *args, dynamic=({1: DYN},) * 4)


def case_farthest_points():
    def model(points):
        chosen = torch.zeros(256, dtype=torch.int64)
        distance, farthest = torch.full_like(points[:, 0], 1e10), points[:, 0].argmax()
        for i in range(256):
            chosen[i] = farthest
            to_it = (points - points[farthest]).square().sum(-1)
            nearer = to_it < distance
            distance[nearer] = to_it[nearer]
            farthest = distance.argmax()
        return chosen

    return case(model, randn(4096, 3), dynamic=({0: DYN},))


def case_experts_by_index():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(256, 8)
            self.experts = nn.ModuleList(nn.Linear(256, 256) for _ in range(8))

        def forward(self, x):
            weights, picks = self.gate(x).softmax(-1).topk(2)
            y = torch.zeros_like(x)
            for e, expert in enumerate(self.experts):
                rows, places = torch.where(picks == e)
                y[rows] += weights[rows, places, None] * F.silu(expert(x[rows]))
            return y

    return Case(Model().eval(), (randn(512, 256),), (), ({0: DYN},))


def case_long_static_filter():
    def model(x):
        y, out = x[:, 0], []
        for t in range(1, x.shape[1]):
            y = 0.9 * y + x[:, t]
            out.append(y)
        return torch.stack(out, 1)

    return case(model, randn(64, 1200))


def case_labels_painted():
    def model(labels):
        image = torch.zeros(*labels.shape, 3)
        for label in range(20):
            image[labels == label] = torch.tensor([label, 2.0 * label, 255.0 - label])
        return image

    return case(model, torch.randint(20, (256, 256)), dynamic=({0: DYN, 1: DYN},))


def case_patches_pasted():
    def model(image, patches):
        image = image.clone()
        for i, patch in enumerate(patches):
            top, left = i * 97 % 480, i * 211 % 480
            image[..., top : top + 32, left : left + 32] = patch
        return image

    return case(model, randn(1, 3, 512, 512), randn(20, 3, 32, 32))


def case_returns_discounted():
    """Each step reads what the last one wrote."""

    def model(rewards):
        returns = rewards.clone()
        for t in reversed(range(rewards.shape[0] - 1)):
            returns[t] += 0.9 * returns[t + 1]
        return returns

    return case(model, randn(600, 256), dynamic=({0: DYN},))


def case_chunks_normalized():
    """The last chunk is shorter."""

    def model(x):
        out = torch.empty_like(x)
        for start in range(0, x.shape[1], 16):
            out[:, start : start + 16] = x[:, start : start + 16].softmax(1)
        return out

    return case(model, randn(2, 3000, 128), dynamic=({1: DYN},))


def case_frames_overlapped_and_added():
    def model(frames):
        wave = frames.new_zeros(frames.shape[0], frames.shape[1] * 128 + 384)
        for t in range(frames.shape[1]):
            wave[:, t * 128 : t * 128 + 512] += frames[:, t] * torch.hann_window(512)
        return wave

    return case(model, randn(2, 500, 512), dynamic=({1: DYN},))


def case_cheapest_path():
    """A table of dynamic programming, in two loops."""

    def model(cost):
        table = torch.zeros(cost.shape[0] + 1, cost.shape[1] + 1)
        for i in range(cost.shape[0]):
            for j in range(cost.shape[1]):
                table[i + 1, j + 1] = cost[i, j] + torch.minimum(table[i, j + 1], table[i + 1, j])
        return table

    return case(model, torch.rand(30, 40), dynamic=({0: DYN, 1: DYN},))
