"""Lists, dicts, sorting, optimizers and draws, as people write them.

Many examples here are too plain to show a fault, so that the comparison at export cannot hide one.
"""

import copy
import heapq
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.nn.utils.rnn import pad_sequence

import onnxscript_ops
from tests import support
from tests.capture.programs import assert_equal, equal_at, exported, rows, stops_at_last


def each(*lists, dtype=None):
    return [[tensor(values, dtype=dtype)] for values in lists]


INTEGERS = each([0], [2, 1, 2, 3, 1], [3, 0, -1, 3], [], dtype=torch.int64)
SCORES = each([1.0, 2.0, 3.0], [3.0, 2.0, 1.0])


@equal_at(rows(4, 1, 7))
def test_records_in_a_list(x):
    found = [{"row": row, "place": (index, "a")} for index, row in enumerate(x)]
    return found[-1]["row"] * found[len(found) // 2]["place"][0]


@equal_at(INTEGERS[:3])
def test_pop_and_insert(x):
    items = x.tolist()
    items.insert(-2, 9)
    items.insert(x[0].item(), 7)
    items[-1] = items.pop(-2) + items.pop(0)
    return tensor(items)


@equal_at(rows(4, 1, 7))
def test_ragged_items_are_joined_and_padded(x):
    parts = [row[row > 0] for row in x]
    return torch.cat(parts), pad_sequence(parts, padding_value=-1.0, padding_side="left")


@equal_at([[(4, 5)], [(0, 5)], [(3, 1)]])
def test_an_empty_item_among_others(x):
    parts = [x[:0]]
    for row in x:
        parts.append(row[None])
    return torch.cat(parts)


@equal_at(each([1.0, 2.0], [-1.0, -2.0], [-1.0, 2.0, 3.0]))
def test_a_filtered_comprehension_may_be_empty(x):
    kept = [value for value in x if value > 0]
    return torch.stack(kept).sum() if kept != [] else x.sum()


@equal_at([[(2, 3)], [(0, 3)], [(3, 0)], [(4, 2)]])
def test_a_product_of_ranges(x):
    total = x.new_zeros(())
    for i, j, sign in itertools.product(range(x.shape[0]), range(x.shape[1]), (1, -2)):
        total = 0.9 * total + sign * x[i, j]
    return total


@equal_at(each([1.0, 2.0, 3.0], [3.0, 1.0, 3.0, 1.0, 0.0, -0.0], []))
def test_sorting_keeps_the_order_of_ties(x):
    order = sorted(range(len(x)), key=lambda index: x[index], reverse=True)
    return tensor(order, dtype=torch.int64)


@equal_at(each([1.0, 2.0, 3.0], [3.0, 1.0, 3.0], [2.0, 0.0, -0.0]))
def test_min_and_max_take_the_first_of_a_tie(x):
    pairs = [(x[index], index) for index in range(3)]
    return tensor([pick(pairs, key=lambda pair: pair[0])[1] for pick in (min, max)])


@equal_at(INTEGERS)
def test_a_dict_keeps_its_order_and_its_views_follow_it(x):
    places = {1: -1}
    values = places.values()
    for index, key in enumerate(x.tolist()):
        places[key] = index
    return tensor(list(places)), tensor(list(values))


@equal_at(each([0.0], [1.0], [2.5], [-0.0], [torch.nan]))
def test_equal_numbers_are_one_key(x):
    table = {(True, 3): 10, (0, 3): 20, (2.5, 3): 30}
    return tensor(table.get((x[0].item(), np.int64(3)), 40))


@equal_at(INTEGERS)
def test_a_loop_reads_what_it_appends(x):
    queue, total = x.tolist(), 0
    for value in queue:
        total = 2 * total + value
        if value > 0:
            queue.append(value - 1)
    return tensor(total)


@equal_at(INTEGERS)
def test_a_reversed_loop_ends_where_its_list_has_shrunk(x):
    items, total = x.tolist(), 0
    for value in reversed(items):
        total = 2 * total + value
        if value > 2:
            items.pop(0), items.pop()
    return tensor(total)


@equal_at(each([0, 0], [1, 1, 1]))
def test_tolist_copies_a_mask(x):
    mask = x > 0
    flags = mask.tolist()
    mask[-1] = False
    return tensor(flags)


@stops_at_last(INTEGERS[:2], warning="shape[0] == 1")
def test_a_heap_is_checked(x):
    heapq.heapify(items := x.tolist())
    return tensor(items[0])


@stops_at_last(SCORES, warning="which object an item")
def test_the_identity_of_a_chosen_item_is_checked(x):
    candidates = [2 * x[index] for index in range(3)]
    return x + 1 if max(candidates, key=abs) is candidates[0] else x - 1


class Candidate:
    def __init__(self, score):
        self.score = score


@stops_at_last(SCORES, warning="which object an item")
def test_a_record_equals_only_itself(x):
    candidates = [Candidate(x[index]) for index in range(3)]
    return x + 1 if max(candidates, key=lambda each: each.score) in candidates[:1] else x - 1


@equal_at(SCORES)
def test_a_record_that_a_flag_picks_equals_its_original(x):
    first, second = Candidate(x[0]), Candidate(x[1])
    return x + 1 if (first, second)[x[0].item() > 2] == second else x - 1


@stops_at_last(each([1.0], [0.1]), warning="0.1")
def test_a_tensor_ties_with_a_float_in_its_own_precision(x):
    return tensor(sorted([(x[0], 0), (0.1, 1)])[0][1])


@equal_at([[(3, 3)], [(2, 4)]])
def test_items_that_only_the_example_makes_alike(x):
    items = [x for _ in range(len(x))]
    items.append(x.T)
    return items[0] * 1


def writes_to_a_repeated_item(x):
    state = x[0] * 1
    items = [state for _ in x]
    items[0].add_(x[0])
    return torch.stack(items)


def writes_to_an_earlier_item(x):
    items, state = list(x), x[0] * 1
    items += [state, x[0] * 2]
    state += x[0]
    return torch.stack(items)


def writes_to_an_earlier_record(x):
    items, state = [(row, 0) for row in x], x[0] * 1
    items.append((state, 1))
    items.append((x[0] * 2, 2))
    state += x[0]
    return items[-2][0]


def writes_through_a_reversed_copy(x):
    items = list(x * 2)
    items[::-1][0].add_(x[0])
    return torch.stack(items)


@pytest.mark.parametrize(
    "model",
    [
        writes_to_a_repeated_item,
        writes_to_an_earlier_item,
        writes_to_an_earlier_record,
        writes_through_a_reversed_copy,
    ],
)
def test_a_write_to_an_item_is_not_lost(model):
    with pytest.raises(onnxscript_ops.ExportError, match="shares memory"):
        exported(model, [[torch.zeros(2, 3)], [(4, 3)]])


def test_the_address_of_a_copy_that_may_be_spared_is_refused():
    def model(x):
        return x * (x.T.contiguous().data_ptr() == x.data_ptr())

    with pytest.raises(onnxscript_ops.ExportError, match="some sizes spare"):
        exported(model, rows(4, 1))


@equal_at(rows(1, 5))
def test_a_tensor_counts_in_place(x):
    y, index = x.clone(), tensor(0)
    while index < len(x):
        y[index] = 2.0 * index
        index += 2
    return y


@equal_at(rows(1, 4))
def test_a_small_constant_is_written_to_through_a_view(x):
    position, total, flag = tensor([0]), x[0], tensor([0])
    for _ in x:
        total = total + x[position[0]]
        position[0] += 1
    if len(x) > 2:
        flag[0] += 1
    return total * (1 + flag.item())


def test_a_hash_of_a_counter_stops_before_it_wraps():
    def model(x):
        for index in range(len(x)):
            x = x + index * 6364136223846793005 % 7
        return x

    program, (_, fitting, wrapping) = exported(model, rows(1, 2, 5))
    assert_equal(program, model, fitting)
    with pytest.raises(Exception, match="assumption"):
        support.run(program, *wrapping)


class Learner(nn.Module):
    def __init__(self, optimizer, **settings):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        self.optimizer = optimizer(self.parameters(), lr=0.1, **settings)
        self.eval()

    def forward(self, x):
        with torch.enable_grad():
            self.optimizer.zero_grad()
            self.layer(x).square().mean().backward()
            self.optimizer.step()
        return self.layer(x).detach()


@pytest.mark.parametrize(
    ("optimizer", "settings"), [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.AdamW, {})]
)
def test_a_step_goes_on_from_the_optimizers_state(optimizer, settings):
    torch.manual_seed(0)
    model, example, other = Learner(optimizer, **settings), torch.randn(4, 3), torch.randn(7, 3)
    model(example)
    twin = copy.deepcopy(model)
    program = onnxscript_ops.export(model, example, dynamic_shapes=({0: "n"},), state=False)
    torch.testing.assert_close(program(other)[0], twin(other))
    torch.testing.assert_close(model(other), program(other)[0])


@equal_at(SCORES)
def test_seeded_draws_are_pytorchs(x):
    noise = torch.rand(3, generator=torch.Generator().manual_seed(7))
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return x[torch.randperm(3)] + torch.randn_like(x) + noise


@stops_at_last(SCORES, warning="== 1")
def test_a_seed_from_data_is_checked(x):
    return x + torch.rand(3, generator=torch.Generator().manual_seed(int(x[0])))


def test_carried_state_is_no_constant_to_draw_from():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.ones(3))

        def forward(self, x):
            y = torch.normal(self.mean, 1.0, generator=torch.Generator().manual_seed(0))
            self.mean += x
            return y

    with pytest.raises(onnxscript_ops.ExportError, match="a generator that it seeds"):
        onnxscript_ops.export(Model().eval(), torch.zeros(3), state=True)


@equal_at(SCORES)
def test_a_constant_is_not_written_to_by_the_other_arm(x):
    coefficients = torch.ones(4)
    if x[0] < 2:
        coefficients[0] = 1000.0
        return x
    return x + float(np.polyval(coefficients.numpy(), 2.0))


@equal_at(
    [[(2, 2, 5, 4), (2, 4, 3, 2)], [(3, 2, 3, 6), (3, 4, 3, 2)], [(1, 2, 3, 2), (1, 4, 3, 2)]]
)
def test_a_group_for_each_item_of_a_batch(x, weight):
    groups = len(x)
    x, weight = x.flatten(0, 1)[None], weight.reshape(2 * groups, 2, 3, 2)
    return (
        F.conv1d(x[0, ..., 0], weight[..., 0, :], padding="same", dilation=2, groups=groups),
        F.conv2d(x, weight, None, (2, 1), (0, 1), groups=groups),
        F.conv_transpose2d(x, weight, None, 2, (1, 0), (1, 0), groups, (1, 2)),
    )


@equal_at([[(4, 5), tensor(1)], [(4, 5), tensor(-2)], [(2, 3), tensor(7)], [(3, 1), tensor(0)]])
def test_a_diagonal_that_the_data_picks(x, offset):
    y, offset = x.clone(), offset.item()
    y.diagonal(offset).add_(1)
    return y, x.diagonal(offset, 1, 0), torch.diag_embed(x, offset, -1, 0), x[0].diag(offset)


def test_dirichlet_and_binomial_draws_have_their_moments():
    def model(alpha, trials):
        beta = torch.distributions.Dirichlet(alpha, validate_args=False).sample()[:, 0]
        return beta, torch.binomial(trials, torch.full_like(trials, 0.3))

    count = 20_000
    args = tensor([0.5, 1.5]).repeat(count, 1), torch.full((count,), 50.0)
    draws = support.run(support.export(model, *args), *args)
    for x, mean, variance in zip(draws, (0.25, 15.0), (0.0625, 10.5), strict=True):
        assert abs(x.mean() - mean) < 6 * (variance / count) ** 0.5
        assert abs(x.var() / variance - 1) < 0.1


@equal_at(rows(4, 1, 2, 7))
def test_rows_zipped_with_a_list(x):
    steps = [torch.sin, torch.cos, torch.tanh]
    stacked = torch.stack([step(row) for row, step in zip(x, steps)])
    total = x.sum(0)
    for index, (scale, row) in enumerate(zip((2, 3, 5), x)):
        total = total * scale + row * index
    else:
        total = -total
    return stacked, total


@equal_at(rows(4, 1, 2, 7))
def test_a_break_among_rows_zipped_with_a_list(x):
    scales, total = [2, 3, 5], x.sum(0)
    for row, scale in zip(x, scales):
        if row[0] > 1:
            break
        total = total * scale + row
    return total


@stops_at_last([[(n, 2, 3)] for n in (4, 1, 7, 0)], warning="its first iteration is unlike")
def test_pieces_are_indexed_by_a_loops_counter(x):
    gates, states, last = x.sigmoid().split(1), [], None
    for index, state in enumerate(x.split(1)):
        if last is not None:
            state = state + gates[index] * last
        last = state.view(state.shape[1:])
        states.append(last)
    return torch.stack(states)


@equal_at(rows(4, 1))
def test_a_draw_with_one_outcome(x):
    return x * random.randint(2, 2) + random.choice([5])


def test_a_weight_has_the_name_of_an_input():
    class Constant(nn.Module):
        def __init__(self):
            super().__init__()
            self.input = nn.Parameter(torch.randn(3))

        def forward(self, input):
            return self.input - input

    model, x = Constant(), torch.randn(2, 3)
    torch.testing.assert_close(onnxscript_ops.export(model, x)(x)[0], model(x))


@stops_at_last(rows(4, 3, 9, 2))
def test_a_piece_that_a_shorter_input_lacks(x):
    pieces = x.split(2)
    return pieces[1].sum(0) + pieces[-2].sum(0)


@stops_at_last(rows(4, 3, 9, 2), warning="IndexError")
def test_a_missing_piece_is_caught(x):
    try:
        return x.split(2)[1].sum(0)
    except IndexError:
        return x.sum(0) - 7


@equal_at([[(5, 3), tensor(index)] for index in (1, 0, -1, -3)])
def test_a_piece_that_data_picks(x, index):
    return x.split(2)[index]


def test_repeated_pieces_are_counted():
    with pytest.warns(UserWarning, match="The graph stops"):
        program, (_, longer) = exported(lambda x: torch.cat(2 * x.split(2)), rows(4, 5))
    with pytest.raises(Exception, match="assumption"):
        support.run(program, *longer)


def test_a_module_that_converts_itself():
    class Router(nn.Linear):
        def forward(self, x):
            return F.linear(x.to(self.wanted), self.to(self.wanted).weight)

    model, x = Router(3, 2), torch.randn(2, 3)
    model.wanted = torch.float32
    torch.testing.assert_close(onnxscript_ops.export(model, x)(x)[0], model(x))
    model.wanted = torch.float64
    with pytest.raises(onnxscript_ops.ExportError, match=r"(?s)its own weights.*test_idioms.py"):
        onnxscript_ops.export(model, x)
    assert model.weight.dtype == torch.float32


@equal_at(rows(4, 1))
def test_a_tensor_like_a_literal(x):
    nothing = torch.empty_like(tensor([]))
    return torch.cat([nothing, x]) + torch.ones_like(tensor([2.0]))


class Experts(nn.ModuleDict):
    def __init__(self):
        super().__init__({f"expert_{n}": nn.Linear(3, 3) for n in (2, 0, 1, "01", "shared")})

    def forward(self, x):
        y, chosen = torch.zeros_like(x), x.argmax(1)
        for expert in chosen.unique():
            y = y + self[f"expert_{expert}"](x) * (chosen == expert)[:, None]
        return y


test_experts_are_picked_by_name = equal_at(rows(2, 1, 9), has=["Loop"])(Experts())


@stops_at_last(rows(2, 1, 3))
def test_a_name_that_is_missing(x):
    return x * {"1 rows": 5, "2 rows": 7, "3 columns": 9}[f"{len(x)} rows"]
