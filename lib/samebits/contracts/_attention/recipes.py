"""Inputs to attention whose answers follow from how they are built, in time linear in the keys.

Every entry of q is a power of two, so a kernel may scale q first. But for the hostile ones, the top score is near 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from samebits.contracts._attention import explanations
from samebits.contracts._attention.batch import formula
from samebits.contracts._attention.draw import LARGEST_FP8, Draw
from samebits.contracts._attention.paging import Paging
from samebits.core.bits.seeded import powers_of_two
from samebits.harness.answers import Answer, Exact, Formula, Unchecked
from samebits.harness.scenario import Case

_LONG_VALUE_SCALE = 1 + 2.0**-8 - 2.0**-11 - 2.0**-20  # nearly half an ULP from bfloat16's and float16's numbers
_LONG_SINK = 4 + 2.0**-6 - 2.0**-12  # bfloat16 makes it 4, which moves its weight by 1.5%
_LONG_QUERY = 1 + 2.0**-4 - 2.0**-7  # it fits bfloat16, and E4M3 makes it 1
_HAIR = 2.0**-14  # torch's kernel for the CPU needs this much, for its approximate exp

_CODE_BITS = 18  # of a key's position
_GAP = 32  # the least by which a needle's score leads. All the other keys together then weigh under 2^-27.
_HOSTILE_PRODUCT = 2.0**15  # q·k still fits float16, and at a scale of 1/2 the score passes the masks of -10,000

_CENSUS_UNIT = 64.0  # keeps the mean over 131,072 keys a normal float16 number
_CENSUS_SLACK = 1 / 8  # of one key, for a kernel that rounds the result of each split

# A key's weight is 2^-level. ln 2 times each of these is within 0.25% of a bfloat16 number.
_LEVELS = torch.tensor([0, 1, 2, 3, 6, 12, 24])
_LEVELS_IN_FLOAT16 = 5  # a kernel may hold its weights in the cache's type, where the others would underflow
_GRADED_SLACK = 1 / 48  # up to level 6, for rounded scores and weights. A scale that is 1% off gives 1/28 there.
_BETWEEN_LEADERS = 521  # keys
_GRADED_SOFTCAP = 4.0  # a real cap would hardly bend such small scores
_ANY_WEIGHTS_SLACK = 1 / 32  # for weights that are no powers of two

_WIDE_SOFTCAP, _BELOW_THE_CAP = 64.0, torch.tensor([0.0, 1, 2, 4, 8])  # in 256ths of the cap
_NEAR_THE_CAP_SLACK = 1 / 10  # a GPU's own tanh may be off by 2^-11, and the cap multiplies that


def _gray(position: torch.Tensor) -> torch.Tensor:
    """Returns codes in which neighbours differ in a single bit."""
    return position ^ (position >> 1)


def _signs(codes: torch.Tensor) -> torch.Tensor:
    """Returns each code's bits as 1 and -1, along a new last axis."""
    raw = codes.int().numpy()[..., None].view(np.uint8)
    return torch.from_numpy(np.unpackbits(raw, axis=-1, count=_CODE_BITS, bitorder="little")).float() * 2 - 1


def needle(draw: Draw, hostile: bool = False, gap: int = _GAP) -> Case:
    """Each key holds a code of its position, and each query that of one visible key, whose value is the answer.

    Half the queries seek the first or the last key that they see. For those, the hidden key just beyond scores higher.
    With `hostile`, all of a query's scores are far below zero or far above.
    """
    paging, bits, shape = draw.paging, draw.bits, draw.q.shape[:2]
    first, last, kind = paging.first[:, None], paging.last[:, None], bits.integers(0, 3, shape)
    anywhere = first + bits.integers(0, 1 << 40, shape) % (last - first + 1)
    target = torch.where(kind == 0, last, torch.where(kind == 1, first, anywhere))
    beyond = torch.where(kind == 0, last + 1, torch.where(kind == 1, (first - 1).clamp(min=0), target))
    lure = (_signs(_gray(target) ^ _gray(beyond)) + 1) / 2
    # Each family and key head has its own code, so keys from the wrong page or head do not fit.
    salts = bits.integers(0, (1 << _CODE_BITS) - 1, (len(paging.kv_lengths), paging.shape.kv_heads))
    slots = paging.slots(paging.request[:, None], target)

    # In units, a bit that matches gives 2 and any other -2. The lure's bit gives it 1, and the target -1.
    scale = 0.5 if hostile else draw.size**-0.5
    unit = 256.0 if hostile else 2.0 ** math.ceil(math.log2(gap / 2 / scale))
    top = _HOSTILE_PRODUCT * bits.signs((*shape, 1)) * hostile
    sought = _signs(_gray(target) ^ salts[paging.family[slots], paging.kv_head]) * (2 - 3 * lure)
    rest = 3 * lure.sum(dim=2, keepdim=True) - 4  # with the -32 beside it, this brings the target to 0
    columns = bits.permutation(draw.size)[: _CODE_BITS + 3]
    draw.q[..., columns] = torch.cat(
        [sought * unit / 16, rest * unit / 16, torch.full_like(rest, -unit / 8), top / 256], 2
    )

    widest = (-9, 8) if draw.problem.fp8 else (-10, 13) if draw.dtype is torch.float16 else (-24, 24)
    v = draw.any_mantissas(widest if hostile else (-3, 2))
    k, codes = draw.keys_beside(v), 16 * _signs(_gray(paging.position)[:, None] ^ salts[paging.family])
    k[..., columns] = torch.cat([codes, torch.tensor([16.0, 256, 256]).expand(*codes.shape[:2], 3)], 2).to(k.dtype)

    has_long_sinks = draw.sinks is not None
    draw.draw_sinks(torch.tensor([0, -64]))  # a half of the weight, or none of it
    share = draw.v_scale / (1 + draw.sink_weights(top.double() * scale))
    sought_values = v[slots, paging.kv_head, : draw.value_size]
    explain = partial(explanations.wrong_key, paging, v[..., : draw.value_size], slots, share.expand(*shape, 1))

    def answer(hair: float) -> Answer:
        return draw.rounded(sought_values.double() * share, hair, explain=explain)

    if has_long_sinks:
        conventions = {"kept in float32": answer(2.0**-7), "rounded to bfloat16": answer(2.0**-5)}
        return draw.case(k, v, scale, draw.strict_or_loose("sinks", conventions))
    if hostile or draw.dtype is torch.float32:  # a score of 2^14 has only 9 bits left for its fraction
        return draw.case(k, v, scale, answer(2.0**-7 if hostile else 2.0**-10))
    if draw.v_scale == _LONG_VALUE_SCALE:
        return draw.case(k, v, scale, draw.either_rounding(answer(_HAIR), answer(2.0**-7)))
    expected = (sought_values.float() * share.float()).to(draw.dtype)
    return draw.case(k, v, scale, Exact(expected, explain=explain, any_zero_sign=True))


def needle_with_a_long_scale(draw: Draw) -> Case:
    """The scale of FP8 values does not fit 16 bits, so a kernel that rounds it rounds on the way."""
    draw.v_scale = _LONG_VALUE_SCALE
    return needle(draw)


def needle_with_long_sinks(draw: Draw) -> Case:
    """The sinks do not fit bfloat16, which is the only type that some kernels take them in."""
    draw.sinks = torch.full(draw.q.shape[1:2], _LONG_SINK)
    return needle(draw)


def census(draw: Draw, saturated: bool = False, score: float = 0.0) -> Case:
    """All scores are equal, and each value is a row of random bits less the row of the key before it.

    So the sum over any run of keys is -1, 0 or 1 in each column, and one key lost shows as clearly among 131,072 as
    among two. With `saturated`, the scores are equal only because they are all far beyond the softcap.
    Otherwise they are `score`.
    """
    paging, bits = draw.paging, draw.bits
    marks = bits.words(draw.k_shape, torch.int8).bitwise_and_(1)
    # Its zeros are negative, a code that other FP8 formats take for NaN.
    v = (marks[paging.previous_slot] - marks).to(draw.dtype).mul_(-_CENSUS_UNIT)
    k, top = draw.keys_beside(v), torch.zeros(())
    k[..., -1] = bits.integers(1, 7, k.shape[:2]) * 16
    if saturated and draw.softcap:
        draw.q[..., -1] = 128 * (signs := bits.signs(draw.q.shape[:2]))
        top = draw.softcap * signs[..., None].double()
    if score:
        k[..., -2], draw.q[..., -2] = 16, score / 8
    draw.draw_sinks(torch.arange(-1, 13) * math.log(2))

    before = paging.previous_slot[paging.slots(paging.request, paging.first)]
    sums = draw.per_query_head(marks[paging.slots(paging.request, paging.last)] - marks[before])
    total = (paging.last - paging.first + 1)[:, None, None] + draw.sink_weights(top)
    one_key = (_CENSUS_UNIT * draw.v_scale / total).expand(*sums.shape[:2], 1)
    explain = partial(explanations.miscounted_keys, paging, marks[..., : draw.value_size], one_key)
    answer = partial(draw.rounded, sums * one_key, explain=explain)
    keys = (paging.last - paging.first + 1)[:, None, None]
    once = answer(4 * _HAIR, magnitude=one_key * (1 + keys / 4096))  # even float32 errs in a long sum
    slack = (2.0**-7 + (keys - 1) * 2.0**-10).clamp(max=_CENSUS_SLACK)
    on_the_way = answer(1.0, magnitude=one_key * (slack + 2.0**-7))
    return draw.case(k, v, 0.5 if saturated or score else draw.size**-0.5, draw.either_rounding(once, on_the_way))


def hostile(draw: Draw) -> Case:
    return census(draw, saturated=True) if draw.softcap else needle(draw, hostile=True)


def graded(draw: Draw, long_queries: bool = False, few_lead: bool = False) -> Case:
    """Weights are powers of two, and each column of the values is filled by the keys of one weight alone.

    The heaviest weight changes along a request, so tiles and splits must be rescaled to each other.
    With `long_queries`, q does not fit E4M3, to which some kernels round it when the cache is FP8.
    With `few_lead`, whole tiles of the faintest keys lie between single heavy ones.
    """
    paging, bits, (slots, kv_heads, size) = draw.paging, draw.bits, draw.k_shape
    levels = _LEVELS[: _LEVELS_IN_FLOAT16 if draw.problem.fp8 or draw.dtype is torch.float16 else None]
    run = max(8, paging.max_kv_length // 7)
    heaviest = bits.integers(0, 3, (paging.max_kv_length // run + paging.page_size + 1, kv_heads))
    grade = bits.integers(0, len(levels) - 1, (slots, kv_heads)).maximum(heaviest[paging.position // run])
    if few_lead:
        grade = torch.where(paging.position % _BETWEEN_LEADERS == 0, 0, len(levels) - 1)[:, None].expand_as(grade)
    v = _filled_by_grade(draw, grade, len(levels))
    k, column = draw.keys_beside(v), int(bits.integers(0, size - 1, ()))
    draw.k_scale = 1.5 if draw.problem.fp8 else 1.0  # no power of two; the softmax's scale makes up for it
    k[..., column], draw.q[..., column] = levels[grade].to(k.dtype), -8.0 * draw.k_scale
    weights = powers_of_two(-levels[grade])[..., None]
    if draw.softcap:
        draw.softcap = _GRADED_SOFTCAP
        weights = (draw.softcap * torch.tanh(weights.log() / draw.softcap)).exp()
    draw.draw_sinks(torch.arange(-2, 7) * math.log(2))

    precise, total = _weighted_means(draw, v, weights)
    answer = partial(draw.rounded, precise, explain=partial(explanations.wrong_weights, paging, precise, levels))
    slack = (levels / 6).clamp(min=1).repeat(size)[:size]  # the error of a rounded score grows with it
    slack[column] = slack.max()  # in a latent cache, keys of every weight fill this one
    magnitude = precise * slack[: draw.value_size]
    if draw.dtype is torch.float16:  # weights that were divided by their sum may be subnormal
        magnitude *= 1 + total / 2**13
    on_the_way = answer(_ANY_WEIGHTS_SLACK if draw.softcap else _GRADED_SLACK, magnitude=magnitude)
    either = on_the_way if draw.softcap else draw.either_rounding(answer(_HAIR), on_the_way)
    if not long_queries:
        return draw.case(k, v, math.log(2) / 8 / draw.k_scale, either)
    # This column meets zeros, and makes a scale that is chosen from q's largest entry a power of two.
    draw.q[..., column - 1] = LARGEST_FP8 / 16 * draw.k_scale
    draw.q[..., column] *= _LONG_QUERY
    conventions = {"kept": on_the_way, "rounded to FP8": answer(1 / 3, magnitude=magnitude)}
    return draw.case(k, v, math.log(2) / 8 / draw.k_scale / _LONG_QUERY, draw.strict_or_loose("queries", conventions))


def ramp(draw: Draw, scale: float) -> Case:
    """Scores rise along the keys, ever more slowly, so the running maximum moves by steps of every size.

    The keys between two powers of two fill columns of their own, so a shift of weight towards early keys shows.
    """
    paging, bits = draw.paging, draw.bits
    # Linear between the powers of two, which stands in for a logarithm that no library promises to round alike.
    fraction, exponent = torch.frexp(paging.position.clamp(max=paging.max_kv_length - 1) + 1.0)
    level = (255 - (exponent - 2 + 2 * fraction) * (255 // paging.max_kv_length.bit_length())).long()[:, None]
    filled = (exponent[:, None, None] - torch.arange(draw.size)) % 8 == 0
    v = (bits.words(draw.k_shape, torch.int8).bitwise_and_(3) * filled).to(draw.dtype).mul_(16)
    k, columns = draw.keys_beside(v), bits.permutation(draw.size)[:2]
    k[..., columns] = torch.stack([level // 16, level % 16], dim=2).to(k.dtype)
    draw.q[..., columns] = torch.tensor([-16.0, -1.0])
    scores = level.double().expand(draw.k_shape[:2])[..., None] * -scale
    draw.draw_sinks(torch.arange(-2, 7))
    weights = (draw.softcap * torch.tanh(scores / draw.softcap) if draw.softcap else scores).exp()
    precise, total = _weighted_means(draw, v, weights)
    magnitude = precise * (1 + total / 2**13) if draw.dtype is torch.float16 else None
    explain = partial(explanations.wrong_rescaling, paging)
    return draw.case(k, v, scale, draw.rounded(precise, _ANY_WEIGHTS_SLACK, magnitude=magnitude, explain=explain))


def plateau(draw: Draw, score: float) -> Case:
    """All scores are one large number, so the statistics of tiles and splits must keep their fractions beside it.

    As in a ramp, a shift of weight between early and late keys shows.
    """
    v = _filled_by_grade(
        draw, torch.frexp(draw.paging.position + 1.0).exponent[:, None].expand(draw.k_shape[:2]) % 8, 8
    )
    k = draw.keys_beside(v)
    k[..., -1], draw.q[..., -1] = 16, score / 8
    precise, total = _weighted_means(draw, v, torch.ones(*draw.k_shape[:2], 1, dtype=torch.float64))
    magnitude = precise * (1 + total / 2**13) if draw.dtype is torch.float16 else None
    explain = partial(explanations.wrong_rescaling, draw.paging)
    return draw.case(k, v, 0.5, draw.rounded(precise, _ANY_WEIGHTS_SLACK, magnitude=magnitude, explain=explain))


def near_the_cap(draw: Draw, sign: int) -> Case:
    """Scores are several times the softcap, where tanh is nearly flat. Once capped, each nearly fits bfloat16."""
    draw.softcap, grade = _WIDE_SOFTCAP, draw.bits.integers(0, len(_BELOW_THE_CAP) - 1, draw.k_shape[:2])
    v = _filled_by_grade(draw, grade, len(_BELOW_THE_CAP))
    ratios = (1 - _BELOW_THE_CAP / 256).atanh().clamp(max=16).bfloat16()[grade]
    k = draw.keys_beside(v)
    k[..., -1], draw.q[..., -1] = ratios.to(k.dtype), sign * draw.softcap * 2
    draw.draw_sinks(sign * draw.softcap + torch.arange(-2, 3))
    precise, _ = _weighted_means(draw, v, (draw.softcap * torch.tanh(sign * ratios.double())).exp()[..., None])
    explain = partial(explanations.which_query, draw.paging)
    return draw.case(k, v, 0.5, draw.rounded(precise, _NEAR_THE_CAP_SLACK, explain=explain))


def _filled_by_grade(draw: Draw, grade: torch.Tensor, grades: int) -> torch.Tensor:
    """Returns values in which the keys of each grade fill columns of their own."""
    filled = (torch.arange(draw.size) % grades == torch.arange(grades)[:, None]).to(torch.int8)[grade]
    return (draw.bits.words(draw.k_shape, torch.int8).bitwise_and_(3) * filled).to(draw.dtype).mul_(16)


def _weighted_means(draw: Draw, v: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the outputs and each one's sum of weights, for weights [slots, Hkv, 1] that all queries agree on."""
    sums = _sums_over_visible_keys(draw.paging, torch.cat([v[..., : draw.value_size] * weights, weights], dim=2))
    total = draw.per_query_head(sums[..., -1:]) + draw.sink_weights()
    return draw.per_query_head(sums[..., :-1]).mul_(draw.v_scale / total), total


def _sums_over_visible_keys(paging: Paging, terms: torch.Tensor) -> torch.Tensor:
    """Turns terms for each slot into their sum for each query token."""
    sums = []
    for request, (queries, keys) in enumerate(paging.shape.lengths):
        tokens = slice(start := int(paging.query_starts[request]), start + queries)
        lowest = int(paging.first[start])
        running = terms.index_select(0, paging.slots(request, torch.arange(lowest - 1, keys).clamp_(min=0)))
        running[0] = 0
        np.cumsum(running.numpy(), axis=0, out=running.numpy())  # torch's is slow along the first axis
        sums.append(running[paging.last[tokens] + 1 - lowest] - running[paging.first[tokens] - lowest])
    return torch.cat(sums)


def _random(draw: Draw) -> tuple[torch.Tensor, torch.Tensor]:
    draw.q = draw.bits.uniform(draw.q.shape, torch.float32, bound=4)
    draw.draw_sinks(draw.bits.uniform((64,), torch.float32, bound=4))
    v = draw.bits.uniform(draw.k_shape, draw.dtype)
    return v if draw.problem.latent else draw.bits.uniform(draw.k_shape, draw.dtype), v


def near_formula(draw: Draw) -> Case:
    """Random inputs, in which every bit of q and k counts."""
    k, v = _random(draw)
    explain = partial(explanations.which_query, draw.paging)
    return draw.case(k, v, draw.size**-0.5, Formula(formula, explain=explain, any_zero_sign=True))


def order(draw: Draw) -> Case:
    """Random inputs, with pairs of equal keys whose large values cancel. What is left shows the order of summation."""
    k, v = _random(draw)
    pairs = torch.arange(0, len(k) - 1, 16)
    k[pairs + 1] = k[pairs]
    if not draw.problem.latent:
        v[pairs], v[pairs + 1] = 256, -256
    return draw.case(k, v, draw.size**-0.5, Unchecked(any_zero_sign=True))


Fill = Callable[[Draw], Case]
FILLS: dict[str, Fill] = {"needle": needle, "census": census, "graded": graded, "hostile": hostile, "random": order}
