"""The operators of `torch.ops._C` that vLLM needs to decode with causal models.

A batch's tokens lie end to end, and `starts` says where each request's begin. `rows` gives each
request's row in the tables that outlive the batch. A cache is `[block, head, slot, dimension]`.
"""

import torch


def _requests_of_tokens(starts, count):
    """For each token, the index of its request in the batch and its place among that one's."""
    starts = starts[: count + 1].long()
    request = torch.repeat_interleave(starts.diff())
    return request, torch.arange(len(request)) - starts[request]


def _slots(table, row, position, block_size):
    return table[row, position // block_size].long() * block_size + position % block_size


def init_cpu_memory_env(nodes):
    pass


def get_scheduler_metadata(*args):
    pass


def gelu_new(out, x):
    out.copy_(torch.nn.functional.gelu(x, approximate="tanh"))


def prepack_moe_weight(weight, out, isa):
    """It must move nothing, since on a CPU vLLM 0.36 does not call it again after a reload."""
    out.copy_(weight)


def cpu_fused_moe(out, x, w13, w2, w13_bias, w2_bias, shares, experts, skip_shares, act, isa):
    assert act == "silu" and w13_bias is None and not skip_shares
    gate, up = torch.einsum("td,tkfd->tkf", x, w13[experts]).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up * shares[..., None].to(x.dtype)
    out.copy_(torch.einsum("tkf,tkdf->td", inner, w2[experts]))


def gather_block_table_cpu(table, out, rows, *_):
    out[: len(rows)] = table[rows]


def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, enabled, padding):
    request, _ = _requests_of_tokens(starts, len(rows))
    count = len(request)
    slots[:count] = _slots(table, rows[request], positions[:count], block_size)
    slots[count:] = padding


def compute_slot_mapping_kernel_impl(starts, positions, table, slots, block_size):
    """The same in vLLM 0.24, whose tables are in the order of the batch."""
    request, _ = _requests_of_tokens(starts, len(starts) - 1)
    slots[: len(request)] = _slots(table, request, positions[: len(request)], block_size)


def prepare_prefill_inputs_cpu(input_ids, upcoming, rows, starts, tokens, prompt_len, computed):
    request, place = _requests_of_tokens(starts, len(rows))
    row = rows[request]
    prefilling = computed[row] < prompt_len[row]
    input_ids[: len(row)][prefilling] = tokens[row, computed[row] + place][prefilling]


def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    request, place = _requests_of_tokens(starts, len(rows))
    positions[: len(request)] = computed[rows[request]] + place
    lengths[: len(rows)] = computed[rows] + starts[: len(rows) + 1].diff()
    lengths[len(rows) :] = 0


def combine_sampled_and_draft_tokens_cpu(input_ids, rows, last, starts, lengths, prompt_len, *_):
    ends = starts[1 : len(rows) + 1].long() - 1
    decoding = lengths[: len(rows)] > prompt_len[rows]
    input_ids[ends[decoding]] = last[rows[decoding], 0].to(input_ids.dtype)
    return ends


def post_update_cpu(rows, computed, last, _, sampled, counts, rejected, starts, tokens, total):
    if starts is not None:  # An earlier stage of a pipeline has counted its tokens already.
        computed[rows] += starts[: len(rows) + 1].diff()
    has_sampled = (counts > 0) & (rows >= 0)
    rows, new = rows[has_sampled], sampled[has_sampled, 0]
    last[rows, 0] = new.to(last.dtype)
    tokens[rows, total[rows]] = new.to(tokens.dtype)
    total[rows] += 1


def gumbel_sample_cpu(logits, rows, temperature, seeds, positions, divide, *_):
    chosen = logits.argmax(-1)
    for at, row in enumerate(rows.tolist()):
        if temperature[row]:
            seed = hash((int(seeds[row]), int(positions[at])))
            odds = (logits[at].float() / (temperature[row] if divide else 1)).softmax(-1)
            chosen[at] = torch.multinomial(odds, 1, generator=torch.Generator().manual_seed(seed))
    return chosen


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_):
    block, slot = slots // key_cache.shape[2], slots % key_cache.shape[2]
    key_cache[block, :, slot] = key[: len(slots)]
    value_cache[block, :, slot] = value[: len(slots)]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, out, starts, lengths, scale, causal, alibi, window, table, *_
):
    assert causal and alibi is None
    for request, length in enumerate(lengths.tolist()):
        new = slice(*starts[request : request + 2].tolist())
        blocks = table[request, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        count = new.stop - new.start
        visible = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        out[new] = torch.nn.functional.scaled_dot_product_attention(
            query[new].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)
