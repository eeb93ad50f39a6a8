"""Python's loops over a dynamic length, or until a condition, are Loops."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import onnxscript_ops
from tests.capture.programs import equal_at, exported, rows, signs, stops_at_last

torch.manual_seed(0)
CELL, LSTM_CELL = nn.GRUCell(3, 3), nn.LSTMCell(3, 2)
NEXT_TOKEN = torch.eye(6).roll(-1, 1)
LOOP = {"has": ["Loop"]}
SEQUENCES = [[(2, 4, 3)], [(3, 7, 3)], [(1, 1, 3)]]


@equal_at(SEQUENCES, **LOOP)
def test_a_recurrence_is_stacked(x):
    state, states = torch.zeros_like(x[:, 0]), []
    for step in range(x.shape[1]):
        state = CELL(x[:, step], state)
        states.append(state)
    return torch.stack(states, 1), state


@stops_at_last([*SEQUENCES[::-1], [(2, 0, 3)]], warning="first iteration is unlike the others")
def test_a_recurrence_traced_at_one_step_from_no_state(x):
    state, outputs = None, []
    for frame in x.unbind(1):
        state = LSTM_CELL(frame, state)
        outputs += [state[0][:, None]]
    return torch.cat(outputs, dim=1), state[1]


@equal_at(SEQUENCES, **LOOP)
def test_writing_each_step_into_the_result(x):
    y, total = torch.empty_like(x), torch.zeros_like(x[:, 0])
    for t in reversed(range(x.size(1))):
        total = 0.9 * total + x[:, t]
        y[:, t] = total
    return y


@equal_at(rows(4, 1, 7), **LOOP)
def test_enumerate_zip_and_comprehensions(x):
    scaled = [row * index for index, row in enumerate(x)]
    sums = torch.stack([a + b for a, b in zip(x, x.flip(0))])
    return torch.stack(scaled), sums, sum(row.square() for row in x)


@equal_at(rows(10, 3, 8, 1), **LOOP)
def test_chunks_of_unequal_length(x):
    pieces = []
    for start in range(0, len(x), 4):
        pieces.append(x[start : start + 4].softmax(0))
    return torch.cat(pieces)


@equal_at(rows(10, 3, 8, 1), **LOOP)
def test_the_pieces_of_a_split(x):
    return torch.cat([piece.softmax(0) for piece in x.split(4)])


@equal_at(rows(3, 0, 5), **LOOP)
def test_no_pass_at_all(x):
    total = torch.zeros(3)
    for row in x:
        total += row
    return total


@equal_at(signs(1, 100, 0.01), **LOOP)
def test_while_on_data(x):
    passes = 0
    while x.norm() > 1:
        x, passes = x / 2, passes + 1
    return x * passes


@equal_at(rows(16, 1, 5), **LOOP)
def test_while_on_a_size_that_shrinks(x):
    while x.shape[0] > 1:
        x = F.avg_pool1d(x.t()[None], 2, ceil_mode=True)[0].t()
    return x


@equal_at(signs(2, 9, 0.1), **LOOP)
def test_while_true_with_a_break(x):
    guess = torch.ones_like(x)
    while True:
        better = (guess + x / guess) / 2
        if (better - guess).abs().max() < 1e-4:
            break
        guess = better
    return better


@equal_at([[torch.tensor([[4]])], [torch.tensor([[1]])], [torch.tensor([[0]])]], **LOOP)
def test_decoding_until_a_stop_token(tokens):
    for _ in range(50):
        token = NEXT_TOKEN[tokens[:, -1]].argmax(-1, keepdim=True)
        tokens = torch.cat([tokens, token], 1)
        if token.item() == 0:
            break
    return tokens


@equal_at(rows(6, 2, 11), **LOOP)
def test_continue_return_and_else(x):
    total = torch.zeros(3)
    for index in range(x.shape[0]):
        if x[index, 0] < 0:
            continue
        if index > 7:
            return -total
        total = total + x[index]
    else:
        total = total * 2
    return total


@equal_at([[(2, 3)], [(4, 1)], [(1, 5)]], **LOOP)
def test_nested_loops(x):
    table = torch.zeros(x.shape[0] + 1, x.shape[1] + 1)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            table[i + 1, j + 1] = x[i, j] + torch.max(table[i, j + 1], table[i + 1, j])
    return table


@equal_at(rows(6, 2, 11), **LOOP)
def test_a_list_that_only_some_passes_add_to(x):
    kept = [x[0]]
    for row in x[1:]:
        if row.sum() > kept[-1].sum():
            kept.append(row)
    return torch.stack(kept)


@equal_at(rows(6, 2, 11), **LOOP)
def test_suppression_as_people_write_it(x):
    order, kept = x[:, 0].argsort(descending=True), []
    while order.numel() > 0:
        best = order[0]
        kept.append(best.item())
        order = order[1:][(x[order[1:]] - x[best]).norm(dim=1) > 1.5]
    return torch.tensor(kept)


@equal_at([[(4, 3), torch.tensor(n)] for n in (2, 0, 5)], **LOOP)
def test_a_count_that_is_an_input(x, count):
    for step in range(count):
        x = x.sin() + step
    return x


@equal_at([[(4, 3), torch.tensor(n)] for n in ([1, 3], [2, 1, 1], [4])], **LOOP)
def test_over_a_list_of_counts(x, counts):
    start, means = 0, []
    for count in counts.tolist():
        means.append(x[start : start + count].mean(0))
        start += count
    return torch.stack(means)


@equal_at(signs(1, -1), lacks=["Loop"])
def test_a_static_loop_is_unrolled(x):
    for layer in (CELL, CELL):
        if x.sum() < 0:
            break
        x = layer(x)
    return x


@stops_at_last(signs(1, 0.1, 1e6))
def test_a_check_inside_a_loop(x):
    passes = 0
    while x.sum() > 1:
        x, passes = x / 2, passes + 1
        assert passes < 10
    return x


def test_a_loop_that_cannot_be_kept_may_not_fix_an_axis():
    def model(x):
        by_name = {}
        for index in range(x.shape[0]):
            by_name[f"row {index}"] = x[index]
        return by_name

    with pytest.raises(onnxscript_ops.ExportError, match=r"axis 0 .* dynamic(.|\n)*for index in"):
        exported(model, rows(3, 4))


@equal_at([[(6, 3), torch.tensor(n)] for n in ([1, 5], [2, 1, 3], [6])], **LOOP)
def test_segments_whose_number_varies(x, counts):
    sizes = counts.tolist()
    parts = [a.softmax(0) * b for a, b in zip(torch.split(x, sizes), x.flip(0).split(sizes))]
    return torch.cat(parts) * max(sizes) + sum(sizes)


@equal_at(rows(3, 1, 6), **LOOP)
def test_lists_are_added(x):
    doubled = [row * 2 for row in x]
    both = [x[0]] + doubled + doubled[::-1]
    return torch.stack(both) * len(both)


def test_a_list_of_a_dynamic_length_cannot_be_a_result():
    with pytest.raises(onnxscript_ops.ExportError, match="axis 0 .* dynamic"):
        exported(lambda x: tree_leaves({"rows": [row * 2 for row in x]}), rows(3, 4))


@stops_at_last(rows(4, 1, 7, 0), warning="first iteration")
def test_a_variable_that_the_first_pass_sets(x):
    for step in range(x.shape[0]):
        state = x[step] if step == 0 else 0.5 * state + x[step]  # noqa: F821
    return state


@stops_at_last(rows(4, 1, 7, 0), warning="its first iteration")
def test_a_first_pass_that_changes_a_rank(x):
    state = torch.ones(3)
    for step in range(x.shape[0]):
        if step == 0:
            state = state.unsqueeze(0).expand(2, 3)
        state = 0.5 * state + x[step]
    return state


@equal_at(rows(4, 1, 7), **LOOP)
def test_inserting_in_front(x):
    backwards = []
    for row in x:
        backwards.insert(0, row * 2)
    return torch.vstack(backwards), torch.hstack(backwards)


@equal_at(SEQUENCES, **LOOP)
def test_what_a_loop_stacks_meets_its_input(x):
    steps = [x[:, step].cumsum(1) for step in range(x.shape[1])]
    return x + torch.stack(steps, 1)


@equal_at(
    [[(len(x), 2, 2), torch.tensor(x)] for x in ([[1, 3]], [[-1, 2], [3, 7], [0, 1]])], **LOOP
)
def test_pasting_patches_at_boxes(patches, boxes):
    def pasted(patch, box):
        patch = F.interpolate(patch[None], size=max(int(box[1] - box[0]), 1), mode="linear")[0]
        image, start, stop = torch.zeros(2, 5), max(box[0], 0), min(box[1], 5)
        image[:, start:stop] = patch[:, start - box[0] : stop - box[0]] / max(patch.norm(), 1.5)
        return image

    return torch.stack([pasted(patch, box) for patch, box in zip(patches, boxes)])
