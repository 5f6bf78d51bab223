// Split-KV attention for sequences of 1 to 16 query tokens, as in Flash-Decoding. Start reading here.
//
//   O = softmax(scale * Q K^T) V      Q [rows][head_size]      K [keys][head_size]      V [keys][value_size]
//
// Decode is bound by reading K and V, and has too few query rows to fill a GPU. So the keys are divided as well:
//
//   grid    [partition of the batch's keys][head block]. A partition holds a split of one or more sequences, which the
//           CTA takes in turn (split_kv.cuh). A head block is query heads of one KV head, and where they fit, all of
//           its GQA group or MLA's heads, which then share one read of K and V. rows = tokens x heads, at most 64.
//   step    The CTA streams a split through a ring of smem stages, 16 x warps_kv keys at a time (kv_loader.cuh).
//   warp    It takes 16 query rows, 16 keys of each step and up to 128 channels of O (layout.cuh). It keeps its own O
//           and online softmax in registers, so warps of different keys exchange nothing until the split ends.
//
// Results are then combined twice, by the same formula (partial.cuh): across the CTA's warps (epilogue.cuh), and, by a
// second kernel, across the splits of a sequence that has several (combine.cu).
#pragma once

#include "gpu/attention/decode/epilogue.cuh"
#include "gpu/attention/decode/kv_loader.cuh"
#include "gpu/attention/decode/q_loader.cuh"
#include "gpu/common/f32_mma.cuh"

namespace ak::decode {

// What the step that loads a stage tells the step that reads it. It is packed into one int, so that a warp can keep
// all stages' in one register: lane s holds that of stage s.
struct StageInfo {
    static constexpr int kByTma = kAnyMask + 1;
    static_assert(kByTma < kSubtileKeys, "the flags take the low bits of a key that is a multiple of 16");
    static_assert(kMaxStages <= kWarpSize, "each stage needs a lane");

    int bits;

    static DEVICE StageInfo of(int key, int mask, bool by_tma) { return {key | mask | (by_tma ? kByTma : 0)}; }

    DEVICE int key() const { return bits & ~(kByTma | kAnyMask); } // the first of this warp's subtile
    DEVICE int mask() const { return bits & kAnyMask; }            // its tile's MaskReasons; 0 for a full tile
    DEVICE bool by_tma() const { return bits & kByTma; }
};

// Gives a split's KV tiles in order, leaving out those that are wholly masked.
template <typename Config> using KvTiles = KvIterator<kKvTileKeys, Config::kHasOptions>;

// One CTA's attention over one split. There are no producer warps: every warp both loads and computes.
template <typename Config> class SplitAttention {
  public:
    DEVICE SplitAttention(const Params &params, const WorkTile &work)
        : params(params), p(params.problem), layout(params.smem), work(work), smem(dynamic_smem_in_register()),
          warp(params.warps) {}

    // The cp.async pipeline. Iteration n starts the loads of step n + stages - 1, and then computes step n. The
    // iterations below 0 only fill the pipeline, and the last ones only drain it. With 3 stages:
    //
    //   iteration      -2  -1   0   1   2 ...
    //   loads step      0   1   2   3   4       into stage step % 3
    //   computes step           0   1   2
    //
    // Bit s of `tma_parities` is the phase that stage s's mbarrier completes next. It carries over between splits.
    DEVICE void run(KvTiles<Config> tiles, int partial_index, uint32_t &tma_parities) {
        load_queries<Config>(params, work, smem);
        KvLoader<Config> loader(params, work, warp.in_subtile);

        StageInfo lane_info = {};
        int key = 0; // the first of the next step to load
        int steps_loaded = 0;
        int write_stage = 0;
        int read_stage = 0;
        bool has_more_keys = true;
        for (int step = 1 - layout.stages; has_more_keys || step < steps_loaded; step++) {
            // ---- Wait for this step's copies ----
            // Only the stages - 2 later groups may still be in flight. The barrier shows each thread's copies to the
            // others, and also frees the stage of the previous step, which is refilled next.
            if (step >= 0) {
                cp_async_wait(layout.stages - 2);
                __syncthreads();
            }

            // ---- Start a later step's copies ----
            // A KV tile lasts 4 / warps_kv steps.
            if (has_more_keys && (key % kKvTileKeys == 0 || key >= tiles.visible.end)) {
                has_more_keys = tiles.advance(params, work);
                key = tiles.key;
            }
            if (has_more_keys) {
                int warp_key = key + kSubtileKeys * warp.kv;
                bool by_tma = loader.load(subtile(write_stage), warp_key, tiles.visible, mbarrier(write_stage));
                if (lane_id() == write_stage) lane_info = StageInfo::of(warp_key, tiles.mask, by_tma);
                key += ak_min(params.warps.keys_per_step(), INT32_MAX - key);
                steps_loaded++;
                write_stage = next_stage(write_stage);
            }
            cp_async_commit(); // even if empty, so that each iteration is one group

            // ---- Compute this step ----
            if (step < 0 || step >= steps_loaded) continue;
            StageInfo info = {shfl(lane_info.bits, read_stage)};
            if (info.by_tma()) {
                TmaLoader::wait(mbarrier(read_stage), tma_parities >> read_stage & 1);
                tma_parities ^= 1 << read_stage;
            }
            attend(subtile(read_stage), info);
            if (params.uses_tma && !info.by_tma()) TmaLoader::fence_smem_writes(); // TMA may refill this stage
            read_stage = next_stage(read_stage);
        }

        // ---- Epilogue ----
        cp_async_wait_all();
        __syncthreads();
        epilogue(params, work, smem, warp, o, softmax, partial_index);
        if (params.uses_tma) TmaLoader::fence_smem_writes();
        __syncthreads(); // before the next split overwrites smem
    }

  private:
    using T = typename Config::T;
    using Scores = AccFragment[1]; // 16 rows x 16 keys
    static constexpr int kWarpsD = Config::kWarpsD;

    const Params &params;
    const ak_attention &p;
    const SmemLayout &layout;
    const WorkTile &work;
    char *smem;
    WarpIndex<Config> warp;
    float plain_scale = p.scale * ak_kv_scale(&p.k_scale, work.sequence.index, work.kv_head);

    AccFragment o[Config::kWarpFragments] = {}; // 16 rows x kWarpChannels, not normalised
    OnlineSoftmax softmax;                      // row_max and row_sum, over this warp's keys

    DEVICE int next_stage(int stage) const { return stage + 1 == layout.stages ? 0 : stage + 1; }
    DEVICE char *subtile(int stage) const { return layout.subtile(smem, warp.kv, stage); }
    DEVICE void *mbarrier(int stage) const { return layout.mbarrier(smem, warp.kv, stage); }

    // One step of FlashAttention, on this warp's 16 rows and 16 keys.
    DEVICE void attend(const char *subtile, StageInfo info) {
        // S = Q K^T
        Scores scores = {};
        multiply_qk(scores, subtile);
        if constexpr (kWarpsD > 1) sum_across_warps_d(scores);
        if (!params.q_is_copied) undo_query_scaling(scores);

        // S = mask(scale * S + bias)
        ScoreScale scale = modify_scores(scores, info);

        // P = exp(S - row_max)
        online_softmax(scores, scale);

        // O += P V
        multiply_pv(scores[0], subtile + layout.v.offset);
    }

    // Whether a channel block takes part in a GEMM. A plain instance pads its rows with zeros, and so asks only where
    // the blocks do not divide among its warps, as D576's nine do not.
    static DEVICE bool has_block(int block, int size) {
        constexpr bool kTakesAll = !Config::kHasOptions && Config::kQkBlocks % kWarpsD == 0;
        return kTakesAll || block * kChannelBlock < size;
    }

    // Over channel blocks d, d + warps_d and so on. Q is read from smem at every step, which spares registers.
    DEVICE void multiply_qk(Scores &scores, const char *k_subtile) const {
        with_format<Config>(layout.k, [&](auto k_rows) {
            using Rows = decltype(k_rows);
            using Operand = typename Rows::Reader::Operand;
            constexpr int kQStride = smem_stride(kType<T>, Config::kWidth) / sizeof(T);
            constexpr int kUnroll = Mma<T>::kUnroll;
            auto *q = reinterpret_cast<const Operand *>(smem) + warp.first_row() * kQStride + warp.d() * kChannelBlock;
            const char *k = k_subtile + warp.d() * Rows::kBlockBytes;
#pragma unroll kUnroll
            for (int block = 0; block < Config::kQkBlocks; block += kWarpsD) {
                if (!has_block(block + warp.d(), p.head_size)) continue;
#pragma unroll kUnroll
                for (int n = 0; n < kFragmentsPerBlock; n++) {
                    auto a = Mma<Operand>::load_a(q + block * kChannelBlock + kFragment * n, kQStride);
                    auto b = Rows::Reader::k_fragment(k + block * Rows::kBlockBytes, Misalignment(p.k, work), n);
                    Mma<Operand>::mma(scores[0], a, b);
                }
            }
        });
    }

    // The warps_d warps of a row each have S over some of the channels. All of them add up all those terms, through
    // smem and in the same order, and so go on with the same S and the same softmax.
    DEVICE void sum_across_warps_d(Scores &scores) const {
        constexpr int kVectors = sizeof(AccFragment) / sizeof(Float4); // of each lane
        constexpr int kVectorStride = kMaxWarps * kWarpSize;
        Float4 *exchange = reinterpret_cast<Float4 *>(smem + layout.exchange_offset) + threadIdx.x; // [vector][thread]
        unrolled_for (int n = 0; n < kVectors; n++) {
            Float4 term;
            memcpy(&term, scores[0].values + 4 * n, sizeof term);
            exchange[n * kVectorStride] = term;
        }
        __syncthreads();
        scores[0] = {};
        unrolled_for (int d = 0; d < kWarpsD; d++) {
            unrolled_for (int n = 0; n < kVectors; n++) {
                Float4 term = exchange[n * kVectorStride + (d - warp.d()) * kWarpSize];
                unrolled_for (int i = 0; i < 4; i++) scores[0].values[4 * n + i] += term.values[i];
            }
        }
    }

    // See convert_query.
    DEVICE void undo_query_scaling(Scores &scores) const {
        const float *factors = layout.q_factors(smem) + warp.first_row();
        for_each_element(scores, [&](float &s, int r, int) { s *= factors[AccFragment::row(r)]; });
    }

    // Hidden keys get -inf. It returns any factor that is left for the softmax to apply.
    DEVICE ScoreScale modify_scores(Scores &scores, StageInfo info) const {
        ScoreMod<1> score_mod(params, work, warp.first_row(), info.key());
        auto free_no_registers = [] {};
        if constexpr (Config::kHasOptions) {
            return score_mod.template apply<Config::kHasOptions, kPrecise<T>>(scores, info.mask(), free_no_registers);
        } else {
            for_each_element(scores, [&](float &s, int, int) { s *= plain_scale; });
            score_mod.template apply<Config::kHasOptions>(scores, info.mask(), free_no_registers); // it only masks
            ScoreScale nothing_left = {};
            nothing_left.factor = 1;
            return nothing_left;
        }
    }

    // Turns S into P, with lazy rescaling. O / row_sum is the same for any row_max, so row_max may trail the true
    // maximum for as long as P stays below about 1024, which f16 holds.
    DEVICE void online_softmax(Scores &scores, ScoreScale scale) {
        // Most steps find no new maximum to speak of. So try the old row_max first, without looking for one.
        TileExp exp = softmax.tile_exp(scale);
        AccFragment probabilities = exp(scores[0]);

        // Where some P came out too large, as at the first visible key, or where S may be huge from a bias: find the
        // step's maxima, move those row_max that trail by more than kRescaleThreshold, multiply their row_sum and O by
        // exp(old row_max - new row_max), and work P out again.
        if (scale.biased || !exp.within_limit()) {
            Rescale rescale = softmax.update(scores, scale);
            rescale.apply(o);
            return;
        }
        scores[0] = probabilities;
        softmax.add(exp); // row_sum += sum of P
    }

    // Over this warp's own channels. P goes from the accumulator to the A operand in registers.
    DEVICE void multiply_pv(const AccFragment &probabilities, const char *v_subtile) {
        with_format<Config>(layout.v, [&](auto v_rows) {
            using Rows = decltype(v_rows);
            using Operand = typename Rows::Reader::Operand;
            constexpr int kBlocks = Config::kWarpChannels / kChannelBlock;
            int first_block = kBlocks * warp.d();
            const char *v = v_subtile + first_block * Rows::kBlockBytes;
            auto a = Mma<Operand>::to_a(probabilities);
            unrolled_for (int block = 0; block < kBlocks; block++) {
                if (!has_block(first_block + block, p.value_size)) continue;
                unrolled_for (int n = 0; n < kFragmentsPerBlock; n++) {
                    auto b = Rows::Reader::v_fragment(v + block * Rows::kBlockBytes, Misalignment(p.v, work), n);
                    Mma<Operand>::mma(o[kFragmentsPerBlock * block + n], a, b);
                }
            }
        });
    }
};

template <typename Config>
__global__ void MAX_REGISTERS(Config::kMaxRegisters, kMaxWarps *kWarpSize)
    split_kv_kernel(GRID_CONSTANT Params params) {
    if constexpr (Mma<typename Config::T>::kCompiled) {
        launch_dependents(); // the combine kernel may start now, and waits for this one before it reads

        uint32_t tma_parities = 0;
        if (params.uses_tma) {
            if (threadIdx.x < kMaxStages * params.warps.warps_kv)
                TmaLoader::init_mbarrier(dynamic_smem() + params.smem.mbarriers_offset + kMbarrierBytes * threadIdx.x);
            __syncthreads();
        }

        // Neighbouring CTAs take different heads of the same keys, which a token-major cache holds together.
        const TileScheduler &scheduler = params.scheduler;
        int first_head = ak_remainder(blockIdx.x, scheduler.head_blocks) * scheduler.heads.value;
        int partition = ak_divide(blockIdx.x, scheduler.head_blocks);

        auto attend_to_split = [&](const SequenceTiles &tiles, ak_range split_keys, int partial_index) {
            WorkTile work = {};
            work.sequence = tiles.sequence;
            work.tokens = ak_min(tiles.sequence.q.padded_length, params.split_kv.max_tokens);
            work.head = first_head;
            work.kv_head = ak_divide(first_head, scheduler.group);
            KvTiles<Config> kv_tiles(params, work, tiles.keys, split_keys);
            SplitAttention<Config>(params, work).run(kv_tiles, partial_index, tma_parities);
        };
        params.split_kv.for_each_split(params.problem, partition, attend_to_split);
    }
}

} // namespace ak::decode
