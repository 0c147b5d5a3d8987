"""Shows each known failure of the attention adapters without samebits. It needs a Hopper GPU and vLLM 0.36.

python benchmarks/attention_failures.py [flashinfer]
"""

import sys

import torch

torch.set_default_device("cuda")
torch.manual_seed(0)


def random(*shape):
    return torch.randn(shape).bfloat16()


def paged(k, v, lengths):
    """Every request reads the same keys, [tokens, 2, 128], in pages of 16."""
    table = torch.arange(len(k) // 16).int().repeat(len(lengths), 1)
    return k.unflatten(0, (-1, 16)), v.unflatten(0, (-1, 16)), table, torch.tensor(lengths).int()


def flash(q, k, v, lengths, **options):
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func

    (k, v, table, used), each = paged(k, v, lengths), len(q) // len(lengths)
    starts = torch.arange(0, len(q) + 1, each).int()
    return flash_attn_varlen_func(
        q, k, v, each, starts, max(lengths), seqused_k=used, causal=True, block_table=table, fa_version=3, **options
    )


def triton(q, k, v, lengths):
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    (k, v, table, used), each, out = paged(k, v, lengths), len(q) // len(lengths), q.new_empty(q.shape)
    starts = torch.arange(0, len(q) + 1, each).int()
    splits = 64, 16, torch.empty(64, 4, 16, 128), torch.empty(64, 4, 16), torch.empty(64, 4, 16)
    options = 128**-0.5, True, (-1, -1), table, 0, None, None, None
    unified_attention(q, k, v, out, starts, each, used, max(lengths), *options, *splits)
    return out


def flashinfer_decode(q, k, v, lengths):
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    k, v, table, _ = paged(k, v, lengths)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(torch.zeros(1 << 27, dtype=torch.uint8), backend="fa2")
    paging = torch.tensor([0, len(k)]).int(), table[0], torch.tensor([16]).int()
    wrapper.plan(*paging, 4, 2, 128, 16, q_data_type=q.dtype)
    return wrapper.run(q, (k, v))


def flashinfer_prefill(q, k, v, lengths):
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    k, v, table, _ = paged(k, v, lengths)
    wrapper = BatchPrefillWithPagedKVCacheWrapper(torch.zeros(1 << 27, dtype=torch.uint8), backend="fa2")
    paging = torch.tensor([0, len(k)]).int(), table[0], torch.tensor([16]).int()
    wrapper.plan(torch.tensor([0, len(q)]).int(), *paging, 4, 2, 128, 16, causal=True, q_data_type=q.dtype)
    return wrapper.run(q, (k, v))


def later_keys_are_seen(window):
    """Causal attention cannot change a query's output when only later values change."""
    length = 2 * window // 16 * 16
    q, k, v = random(length, 4, 128), random(length, 2, 128), random(length, 2, 128)
    before, cuts, leaks = flash(q, k, v, [length], window_size=[window - 1, 0]), range(1, length, 7), []
    for cut in cuts:
        after = flash(q, k, torch.cat([v[:cut], -v[cut:]]), [length], window_size=[window - 1, 0])
        leaks += [cut] * (not torch.equal(after[:cut], before[:cut]))
    where = f", from {leaks[0]} to {leaks[-1]}" if leaks else ""
    print(f"flash, window {window}: later values change earlier outputs at {len(leaks)} of {len(cuts)} cuts{where}")


def a_sink_overflows():
    """The first 1,024 keys score -128, and the last 1,024 and the sink 0. Every value is 1, so the answer is near 1."""
    q, k, v = (
        torch.ones(1, 4, 128).bfloat16(),
        torch.zeros(2048, 2, 128).bfloat16(),
        torch.ones(2048, 2, 128).bfloat16(),
    )
    k[:1024] = -1
    for splits in (1, 0):
        out = flash(q, k, v, [2048], softmax_scale=1.0, s_aux=torch.zeros(4).bfloat16(), num_splits=splits)
        print(f"flash with a sink, num_splits={splits}: {out[0, 0, 0]:.3f}")


def bytes_follow_the_batch(attend):
    q, k, v = random(2048, 4, 128), random(2048, 2, 128), random(2048, 2, 128)
    alone = attend(q[-1:], k, v, [2048])[0]
    for where, queries, lengths in (("among 200 requests", q[-200:], [2048] * 200), ("in a prefill", q, [2048])):
        differing = int((attend(queries, k, v, lengths)[-1] != alone).sum())
        print(f"{attend.__name__}: {differing} of {alone.numel()} outputs of a decode differ {where}")


def a_stride_is_ignored(attend):
    q, k, v = random(1, 4, 256)[..., ::2], random(64, 2, 128), random(64, 2, 128)
    error = (attend(q, k, v, [64]) - attend(q.contiguous(), k, v, [64])).abs().max()
    print(f"{attend.__name__}: a view of q and its copy give outputs up to {error:.2f} apart")


if sys.argv[1:] == ["flashinfer"]:
    a_stride_is_ignored(flashinfer_decode)
    a_stride_is_ignored(flashinfer_prefill)
else:
    for size in (128, 512, 1000, 1024, 4096):
        later_keys_are_seen(size)
    a_sink_overflows()
    bytes_follow_the_batch(flash)
    bytes_follow_the_batch(triton)
    a_stride_is_ignored(triton)
