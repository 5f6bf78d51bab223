// What the fused backward kernel's main loops share: waiting for a step, its S and dP, and their softmax.
#pragma once

#include "cuda/sm90/backward/fused/dropout.cuh"
#include "cuda/sm90/backward/fused/loader.cuh"
#include "cuda/sm90/backward/fused/step_finder.cuh"

namespace ak::sm90::fused {

// A plain step has only full tiles, and no option that changes their softmax.
enum StepKind { kNoStep, kPlainStep, kOtherStep };

template <typename Config> class Warpgroup {
  public:
    DEVICE Warpgroup(const Params &params, int warp)
        : params(params), p(params.problem.forward), index(warp / kBackwardWarps), warp(warp) {}

  protected:
    using T = typename Config::T;
    using Scores = typename Config::Scores;
    static constexpr int kScoreFragments = sizeof(Scores) / sizeof(AccFragment);

    const Params &params;
    const ak_attention &p;
    typename Config::Smem &smem = Config::smem();
    int index;
    int warp; // of the CTA
    float scale = score_scale(p, sequence(), smem.work.kv_head);
    float v_scale = value_scale(p, sequence(), smem.work.kv_head);

    DEVICE const ak_sequence &sequence() const { return smem.work.sequence; }

    // Which 64 of the CTA's keys this warpgroup has, and which slice of the channels.
    DEVICE int key_tile() const { return Config::kKeyTiles > 1 ? index : 0; }
    DEVICE int slice() const { return Config::kSlices > 1 ? index : 0; }

    DEVICE int first_key() const { return smem.work.token + key_tile() * kWgmmaRows; }

    // For wgmma's descriptors, which would otherwise be kept in registers through the main loop.
    static DEVICE int uniform(int x) { return shfl(opaque(x), 0); }

    static DEVICE uint32_t opaque_thread() { return opaque(static_cast<int>(threadIdx.x)); }

    // The second warpgroup, which is the last to read a stage, loads step n into it. The first prefetches that step's
    // bias, and finds the next step. A barrier must come between two calls.
    DEVICE void look_ahead(uint32_t n) {
        Loader<Config> loader = {params, warp % kBackwardWarps};
        if (index == 1) return loader.load_step(n);
        if (params.has_band_mask_and_bias) loader.prefetch_bias(n);
        if (warp == 0) StepFinder<Config>{params}.find(n + 1);
    }

    // Fills the stages, and waits for K and V.
    DEVICE void start_loading() {
        if (index == 1) {
            rolled_for (int n = 0; n < Config::kStages; n++) Loader<Config>{params, warp % kBackwardWarps}.load_step(n);
            if (warp == kBackwardWarps) prefetch_later_cta<Config>(params);
            sync_warp();
        }
        smem.kv_full.wait(0);
        int end = (key_tile() + 1) * kWgmmaRows;
        int begin = shfl(ak_max(sequence().kv.length - smem.work.token, end - kWgmmaRows), 0);
        bool ends_tensor = sequence().kv.start + sequence().kv.length == p.keys.tokens; // TMA has then given zeros
        if (slice() == 0 && warp_any(!ends_tensor)) {
            zero_rows(smem.K, begin, end);
            zero_rows(smem.V, begin, end);
        }
        fence_proxy_async();
    }

    // Waits for the operands of step n. If a tile is short, the first warpgroup zeroes its rows past the sequence's
    // end.
    DEVICE StepKind wait_for_step(uint32_t n) {
        int stage = n % Config::kStages;
        int first_flags = smem.tiles_of(n)[0].flags;
        int all_flags = 0;
        bool is_plain = !params.needs_general_softmax && !p.dropout.threshold;
        unrolled_for (int i = 0; i < Config::kStepTiles; i++) {
            int flags = smem.tiles_of(n)[i].flags;
            all_flags |= flags;
            is_plain &= own_flags(flags) == AK_TILE_VISIBLE;
        }
        smem.full[stage].wait(n / Config::kStages % 2);
        unrolled_for (const auto &rows : smem.lse_delta[stage]) is_plain &= !rows.has_huge_lse();
        if (warp_any(first_flags && all_flags & kShortTile)) {
            if (index == 0) zero_missing_queries(n);
            // Warpgroups that take turns need not meet, since the first reads the zeros first.
            if constexpr (Config::kIsWide)
                __syncthreads();
            else
                Config::sync();
        }
        if (!first_flags) return kNoStep;
        return is_plain ? kPlainStep : kOtherStep;
    }

    // S^T = K Q^T, or dP^T = V dO^T, for the step's queries from `first_query` on.
    template <int kFragments, typename Keys, typename Queries>
    DEVICE void issue_scores(AccFragment (&scores)[kFragments], const Keys &keys, const Queries &queries,
                             int first_query = 0) const {
        constexpr bool kTransposed = false;
        int key_row = uniform(key_tile()) * kWgmmaRows;
        wgmma_fence();
        unrolled_for (int d = 0; d < Keys::kColumnBlocks * kSwizzleColumns; d += 16) {
            Wgmma<T, kFragments>::template issue<kTransposed>(scores, keys.descriptor(key_row, d),
                                                              queries.descriptor(first_query, d), d > 0);
        }
        wgmma_commit();
    }

    // Both work in place, on the queries from `first_query` on of tile i of step n: S becomes P, and dP becomes dS.
    // The first is for a plain step.

    DEVICE void apply_plain_softmax(Scores &S, Scores &dP, uint32_t n, int i, int first_query = 0) const {
        softmax_of(n, i, first_query).apply_plain(S, dP, scale, v_scale);
    }

    DEVICE void apply_softmax(Scores &S, Scores &dP, uint32_t n, int i, int first_query = 0) const {
        SoftmaxBackward<Config> softmax = softmax_of(n, i, first_query);
        const QueryTile &tile = smem.tiles_of(n)[i];
        int flags = shfl(tile.flags, 0);
        // Only the other warpgroup's keys may be visible, or the tile may only fill its step. It is then masked as if
        // it lay past the last key.
        bool is_empty = !(own_flags(flags) & AK_TILE_VISIBLE);
        bool is_partial = own_flags(flags) == AK_TILE_PARTIAL;
        bool is_inside =
            tile.query <= smem.origin.length - kTileQueries && first_key() <= sequence().kv.length - kMaskTile;
        bool adds_bias = is_partial && params.has_band_mask_and_bias && is_inside;
        bool is_general = params.needs_general_softmax || softmax.rows.has_huge_lse() ||
                          (is_partial && !params.has_band_mask && !adds_bias);
        softmax.tile = {tile.head, tile.query, is_empty ? sequence().kv.length : first_key(), own_flags(flags)};
        if (warp_any(is_general && !is_empty)) {
            softmax.template apply<ScoreGradient::kBeforeSoftcap>(S, dP, scale, v_scale);
            return;
        }

        bool needs_mask = warp_any(is_empty || is_partial);
        if (warp_any(adds_bias)) softmax.add_dense_bias(S, scale);
        float scale_left = adds_bias ? 1 : scale;
        if (p.dropout.threshold) {
            ScoreTile of_warp = {tile.head, tile.query + first_query, first_key() + 16 * Config::warp()};
            KeepBits<kScoreFragments> keep(p, sequence().index, of_warp);
            keep.apply(dP);
            softmax.apply_plain(S, dP, scale_left, v_scale);
            keep.apply(S);
        } else {
            softmax.apply_plain(S, dP, scale_left, v_scale);
        }
        if (needs_mask) softmax.mask_band(S, dP);
    }

    // The warp's fragment of P^T or dS^T whose columns begin at `query`. `thread` is from opaque_thread().
    template <typename Tile>
    DEVICE void store_scores(Tile &to, int query, const OperandFragment &fragment, uint32_t thread) const {
        uint32_t row = thread / kWarpSize % (Config::kCtaKeys / 16) * 16 + thread % 16;
        stmatrix_x4(to.at(row, query + thread / 16 % 2 * 8), fragment.pairs);
    }

    // dV += P^T dO, or dK += dS^T Q, for the step's queries from `first_query` on.
    template <int kFragments, int kDepth, typename Rows>
    DEVICE void issue_gradient(AccFragment (&gradient)[kFragments], const OperandFragment (&weights)[kDepth],
                               const Rows &rows, int first_query = 0) const {
        constexpr bool kTransposed = true; // the sum runs over the rows of Q and dO
        wgmma_fence();
        unrolled_for (int j = 0; j < kDepth; j++) {
            Wgmma<T, kFragments>::template issue<kTransposed>(gradient, weights[j],
                                                              rows.descriptor(first_query + 16 * j, 0), true);
        }
        wgmma_commit();
    }

    // dQ = dS K for one query tile, and the channels of K from a column on.
    template <int kFragments, typename Tile>
    DEVICE void issue_dq(AccFragment (&dQ)[kFragments], const Tile &dS_transposed, int column) const {
        constexpr bool kTransposed = true; // both are stored with the keys, over which the sum runs, as their rows
        wgmma_fence();
        unrolled_for (int key = 0; key < Config::kCtaKeys; key += 16) {
            Wgmma<T, kFragments>::template issue<kTransposed, kTransposed>(dQ, dS_transposed.descriptor(key, 0),
                                                                           smem.K.descriptor(key, column), key > 0);
        }
        wgmma_commit();
    }

    template <typename Dk, typename Dv> DEVICE void store_dk_dv(Dk &dK, Dv &dV) const {
        const WorkTile &work = smem.work;
        if (params.group_parts.value > 1) {
            params.dk.add<Config::kHeadSize>(params.key_sums_tile(work, key_tile()), slice(), dK);
            params.dv.add<Config::kValueSize>(params.key_sums_tile(work, key_tile()), slice(), dV);
            return;
        }
        store_gradient<Config>(params, sequence(), dK, scale, params.problem.dk, p.head_size, work.kv_head, first_key(),
                               slice());
        store_gradient<Config>(params, sequence(), dV, v_scale, params.problem.dv, p.value_size, work.kv_head,
                               first_key(), slice());
    }

  private:
    DEVICE int own_flags(int tile_flags) const { return tile_flags >> 2 * key_tile() & AK_TILE_PARTIAL; }

    DEVICE SoftmaxBackward<Config> softmax_of(uint32_t n, int i, int first_query) const {
        return {p, sequence(), {}, smem.masks[index][i], smem.lse_delta[n % Config::kStages][i], first_query};
    }

    DEVICE void zero_missing_queries(uint32_t n) {
        int stage = n % Config::kStages;
        rolled_for (int i = 0; i < Config::kStepTiles; i++) {
            int queries = shfl(ak_min(smem.origin.length - smem.tiles_of(n)[i].query, kTileQueries), 0);
            zero_rows(smem.Q[stage], i * kTileQueries + queries, (i + 1) * kTileQueries);
            zero_rows(smem.dO[stage], i * kTileQueries + queries, (i + 1) * kTileQueries);
        }
        fence_proxy_async();
    }
};

} // namespace ak::sm90::fused
