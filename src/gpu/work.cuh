// How the query rows of a call are cut into tiles and numbered, from host-side bounds alone.
#pragma once

#include "core/visibility.h"

namespace ak {

// Numbers the runs of `tokens` queries in all sequences. Padded sequences get `each` slots. Packed ones, where
// that would leave most slots empty, start at slot start / tokens + b: no prefix sum, and one spare slot each.
struct Slots {
    int32_t tokens, each;
    int64_t count;

    static Slots of(const ak_attention &p, int tokens) {
        int64_t each = ak_ceil_div(p.queries.max_length, tokens), packed = int64_t{p.queries.tokens / tokens} + p.batch;
        if (p.queries.starts.data && packed < each * p.batch) return {tokens, 0, packed};
        return {tokens, static_cast<int32_t>(each), each * p.batch};
    }

    DEVICE int first(int b, int start) const { return each ? b * each : start / tokens + b; }

    // The slot's sequence and first token; false for a spare slot.
    DEVICE bool locate(const ak_attention &p, int slot, ak_sequence &sequence, int &token) const {
        int low = each ? slot / each : 0;
        for (int high = each ? 0 : p.batch; high - low > 1;) {
            int middle = low + (high - low) / 2;
            bool before =
                first(middle, ak_clamp(ak_int_at(&p.queries.starts, 0, middle, 0), 0, p.queries.tokens)) <= slot;
            low = before ? middle : low;
            high = before ? high : middle;
        }
        sequence = ak_sequence_at(&p, low);
        int64_t offset = int64_t{slot - first(low, sequence.q.start)} * tokens;
        token = static_cast<int>(offset);
        return offset >= 0 && offset < sequence.q.rows;
    }
};

// One tile of query rows: row r is token r / heads and head r % heads, counted from the first of each.
struct Work {
    ak_sequence sequence;
    int32_t token, tokens; // `tokens` includes rows past the sequence's length, which are written too
    int32_t head, kv_head;

    DEVICE int real_tokens() const { return ak_clamp(sequence.q.length - token, 0, tokens); }
};

// A row of a tile. Spare rows repeat the last token and are not stored.
struct Row {
    int32_t token, head;
    bool stored;
};

// Heads of one group share a tile, so K and V are read once for them all and the causal diagonal is short.
// Items go section by section, each with few enough heads for their K and V to stay in L2, and within a
// section from the last tokens, which see the most keys, to the first.
struct Tiling {
    Slots slots;
    int32_t heads;     // in a tile; it divides the group
    uint32_t per_head; // 2^16 / heads, rounded up, which divides a row number exactly
    int32_t runs;      // of slots: one for each head block, and for each sequence where they are padded
    int32_t section;   // runs in a section
    int32_t run_slots;
    int64_t items;

    static Tiling of(const ak_attention &p, int rows, int64_t cache_bytes) {
        int heads = 1;
        auto tiles = [&](int h) { return p.group / h * ak_ceil_div(p.queries.max_length, rows / h); };
        for (int h = 2; h <= ak_min(p.group, rows); h++)
            if (p.group % h == 0 && tiles(h) <= tiles(heads)) heads = h;
        Tiling t = {Slots::of(p, rows / heads), heads, static_cast<uint32_t>(ak_ceil_div(1 << 16, heads))};
        int64_t runs = int64_t{p.q_heads / heads} * (t.slots.each ? p.batch : 1);
        int64_t head_bytes = ak_max64(1, int64_t{p.keys.max_length} * (p.head_size + p.value_size) * 2);
        int64_t cached = ak_max64(1, cache_bytes / 2 / head_bytes) * (p.group / heads);
        t.runs = static_cast<int32_t>(runs);
        t.section = static_cast<int32_t>(ak_ceil_div(runs, ak_ceil_div(runs, cached)));
        t.run_slots = t.slots.each ? t.slots.each : static_cast<int32_t>(t.slots.count);
        t.items = t.slots.count * (p.q_heads / heads);
        return t;
    }

    ak_status check(ak_error *error) const {
        if (items <= INT32_MAX / 2) return AK_OK;
        return AK_FAIL(error, AK_UNSUPPORTED, "q has %lld tiles of rows; a GPU call takes fewer than 2^30",
                       static_cast<long long>(items));
    }

    DEVICE bool locate(const ak_attention &p, uint32_t item, Work &work) const {
        uint32_t first_run = item / (section * run_slots) * section, within = item - first_run * run_slots;
        uint32_t width = ak_min(section, runs - first_run), run = first_run + within % width;
        uint32_t head_blocks = p.q_heads / heads, slot = run / head_blocks * run_slots + run_slots - 1 - within / width;
        work.head = run % head_blocks * heads;
        work.kv_head = work.head / p.group;
        if (!slots.locate(p, slot, work.sequence, work.token)) return false;
        work.tokens = ak_min(slots.tokens, work.sequence.q.rows - work.token);
        return true;
    }

    DEVICE Row row(const Work &work, int r) const {
        int step = r * per_head >> 16;
        return {work.token + ak_min(step, work.tokens - 1), work.head + r - step * heads, step < work.tokens};
    }
};

} // namespace ak
