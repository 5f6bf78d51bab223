// Reads the segment ids of a tile's queries and keys. A query sees the keys whose id equals its own.
#pragma once

#include "gpu/attention/params.cuh"

namespace ak {

// The ids of tokens that are not valid, or whose id is negative. They are unequal, so that they never match.
constexpr int kHiddenKeySegment = -1;
constexpr int kHiddenQuerySegment = -2;

// Of token(0), token(1) and so on. The tests lie outside the loops so that a table's loads go out together.
template <int kCount, typename Token>
DEVICE void read_segments(int (&segments)[kCount], const ak_token_tables &tables, int b, int hidden, Token token) {
    unrolled_for (int &segment : segments) segment = 0;
    if (tables.segments.data) {
        unrolled_for (int n = 0; n < kCount; n++)
            segments[n] = *reinterpret_cast<const int32_t *>(ak_entry(&tables.segments, b, token(n)));
    }
    if (tables.valid.data) {
        unrolled_for (int n = 0; n < kCount; n++) segments[n] |= *ak_entry(&tables.valid, b, token(n)) ? 0 : -1;
    }
    unrolled_for (int &segment : segments) segment = segment < 0 ? hidden : segment;
}

// A warp's lanes take the keys from `key` on in turn. The sequence must have some, and its last stands in for more.
template <int kCount>
DEVICE void read_key_segments(int (&segments)[kCount], const ak_attention &p, const ak_sequence &sequence, int key) {
    read_segments(segments, p.kv_tables, sequence.index, kHiddenKeySegment, [&](int n) {
        return sequence.kv.start + key + ak_min(n * kWarpSize + lane_id(), sequence.kv.length - 1 - key);
    });
}

// Of the sequence's queries query(0), query(1) and so on.
template <int kCount, typename Query>
DEVICE void read_query_segments(int (&segments)[kCount], const ak_attention &p, const ak_sequence &sequence,
                                Query query) {
    read_segments(segments, p.q_tables, sequence.index, kHiddenQuerySegment,
                  [&](int n) { return sequence.q.start + query(n); });
}

} // namespace ak
