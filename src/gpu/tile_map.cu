#include AK_VENDOR_HEADER

#include "gpu/walk.cuh"

namespace ak {
namespace {

struct MapJob {
    ak_attention problem;
    TileMap map;
};

struct Cell {
    ak_sequence sequence;
    int head, token, tokens, key, keys;
};

// The span of `count` tokens, at most a cell's, given that of one and how to join two.
template <typename One, typename Join> DEVICE auto span_of_tokens(int count, One one, Join join) {
    auto span = one(ak_min(lane_id(), count - 1));
    unrolled_for (int i = kLanes; i < kCell; i += kLanes) span = join(span, one(ak_min(i + lane_id(), count - 1)));
    int32_t bounds[2][sizeof span / 8]; // every field's least, then its greatest
    memcpy(bounds, &span, sizeof span);
    unrolled_for (int32_t &low : bounds[0]) low = min_of_lanes(low);
    unrolled_for (int32_t &high : bounds[1]) high = max_of_lanes(high);
    memcpy(&span, bounds, sizeof span);
    return span;
}

// Of a whole cell of a 16-bit bias, 16 bytes at a time. This is how llama.cpp gives causality.
DEVICE int mark_narrow_bias(const ak_attention &p, const Cell &cell) {
    constexpr int kRowLanes = kCell / 8, kStep = kLanes / kRowLanes;
    uint32_t hidden = pack(p.bias.type, -INFINITY, -INFINITY), visible = 0, altered = 0;
    const char *from = ak_pair_row(&p.bias, cell.sequence.index, cell.head, cell.token + lane_id() / kRowLanes) +
                       2 * cell.key + lane_id() % kRowLanes * 16;
    unrolled_for (int row = 0; row < kCell; row += kStep) {
        uint4 x = *reinterpret_cast<const uint4 *>(from + row * p.bias.query);
        visible |= (x.x ^ hidden) | (x.y ^ hidden) | (x.z ^ hidden) | (x.w ^ hidden);
        altered |= x.x | x.y | x.z | x.w;
        if (row == kStep && any_lane(visible) && any_lane(altered & 0x7fff7fff)) break;
    }
    return any_lane(visible) * AK_SOME_VISIBLE | any_lane(altered & 0x7fff7fff) * AK_SOME_ALTERED;
}

// A real bias is known to be mixed after its first rows, so only masks are read whole.
DEVICE int mark_dense(const ak_attention &p, const Cell &cell) {
    if (!p.mask.data && p.bias.key == 2 && p.bias.type != AK_F32 && address_bits(p.bias) % 16 == 0 &&
        cell.tokens == kCell && cell.keys == kCell)
        return mark_narrow_bias(p, cell);
    constexpr int kRowsInFlight = 8;
    int b = cell.sequence.index, rows = p.bias.query || p.mask.query ? cell.tokens : 1, marks = 0;
    for (int first = 0; first < rows && marks != AK_MIXED; first += kRowsInFlight) {
        float terms[kRowsInFlight * kCell / kLanes] = {};
        auto each_entry = [&](const ak_pairs &pairs, auto visit) {
            unrolled_for (int n = 0; n < kRowsInFlight * kCell / kLanes; n++) {
                int i = cell.token + ak_min(first + n % kRowsInFlight, rows - 1);
                int j = cell.key + ak_min(n / kRowsInFlight * kLanes + lane_id(), cell.keys - 1);
                visit(terms[n], ak_pair_row(&pairs, b, cell.head, i) + j * pairs.key);
            }
        };
        if (p.bias.type == AK_F32)
            each_entry(p.bias, [](float &term, const char *entry) { term = read_bias(AK_F32, entry); });
        else if (p.bias.data)
            each_entry(p.bias, [&](float &term, const char *entry) { term = read_bias(p.bias.type, entry); });
        if (p.mask.data) each_entry(p.mask, [](float &term, const char *entry) { term = *entry ? term : -INFINITY; });
        unrolled_for (float term : terms) marks |= ak_mark_term(term);
        marks =
            any_lane(marks & AK_SOME_VISIBLE) * AK_SOME_VISIBLE | any_lane(marks & AK_SOME_ALTERED) * AK_SOME_ALTERED;
    }
    return marks;
}

DEVICE int mark_cell(const ak_attention &p, const Cell &cell) {
    ak_range reach = KeyRanges::of(p, cell.sequence, cell.token, ak_max(cell.tokens, 0)).reach;
    bool has_positions = p.queries.positions.data || p.keys.positions.data;
    if (cell.tokens <= 0 || cell.keys <= 0) return has_positions * AK_SOME_ALTERED;
    if (!has_positions && (cell.key >= reach.end || cell.key + cell.keys <= reach.begin)) return 0;
    ak_query_span queries = span_of_tokens(
        cell.tokens, [&](int i) { return ak_span_of_query(ak_query_at(&p, &cell.sequence, cell.token + i)); },
        ak_join_queries);
    ak_key_span keys = span_of_tokens(
        cell.keys, [&](int j) { return ak_span_of_key(ak_key_at(&p, &cell.sequence, cell.key + j)); }, ak_join_keys);
    int marks = ak_mark_tile(&queries, &keys);
    if (!(marks & AK_SOME_VISIBLE)) return marks;
    if (!p.queries.positions.data && !p.keys.positions.data) { // the walk knows the edges that positions make
        queries.high.first = INT32_MIN, queries.low.last = INT32_MAX;
        marks = ak_mark_tile(&queries, &keys);
    }
    if (!ak_has_dense_rules(&p)) return marks;
    return (marks & AK_SOME_ALTERED) | mark_dense(p, cell);
}

// A block makes one word at a time, with a warp for each cell.
__global__ void __launch_bounds__(kCellsPerWord *kLanes) mark_cells(KERNEL_ARGUMENT MapJob job) {
    __shared__ uint32_t marks[kCellsPerWord];
    const ak_attention &p = job.problem;
    const TileMap &map = job.map;
    for (int64_t word = blockIdx.x; word < map.word_count(); word += gridDim.x) {
        int64_t row = word / map.row_words;
        Cell cell;
        if (!map.slots.locate(p, static_cast<int>(row / map.heads), cell.sequence, cell.token)) continue;
        cell.head = static_cast<int>(row % map.heads);
        cell.tokens = ak_min(kCell, cell.sequence.q.length - cell.token);
        cell.key = (static_cast<int>(word % map.row_words) * kCellsPerWord + warp_id()) * kCell;
        cell.keys = ak_min(kCell, cell.sequence.kv.length - cell.key);
        uint32_t mine = mark_cell(p, cell);
        if (lane_id() == 0) marks[warp_id()] = mine << 2 * warp_id();
        __syncthreads();
        if (threadIdx.x == 0) {
            for (uint32_t other : marks) mine |= other;
            map.words[word] = mine;
        }
        __syncthreads();
    }
}

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) fill_layout(KERNEL_ARGUMENT ak_layout layout) {
    for (int64_t n = blockIdx.x * kThreads + threadIdx.x; n < ak_layout_words(&layout); n += gridDim.x * kThreads)
        layout.bits[n] = ak_layout_word(&layout, n);
}

} // namespace

ak_status fill_tile_map(const ak_call &call, const ak_attention &problem, const TileMap &map) {
    if (int64_t words = ak_layout_words(&problem.layout))
        AK_TRY(launch(call, fill_layout, {ak_min64(ak_ceil_div(words, kThreads), 1 << 20), kThreads}, problem.layout));
    if (!map.words) return AK_OK;
    return launch(call, mark_cells, {ak_min64(map.word_count(), 1 << 20), kCellsPerWord * kLanes},
                  MapJob{problem, map});
}

} // namespace ak
