// What the fused backward kernel's two main loops share: waiting for a step, its S and dP, and their softmax.
#pragma once

#include "cuda/sm90/backward/fused/dropout.cuh"
#include "cuda/sm90/backward/fused/loader.cuh"

namespace ak::sm90::fused {

// How a tile's softmax goes. Those before kGeneral may have dropout, but no other option.
enum Path { kNoStep, kPlain, kBandMask, kGeneral };

template <typename Config> class Warpgroup {
  public:
    DEVICE Warpgroup(const Params &params, int warp)
        : params(params), p(params.problem.forward), index(warp / kBackwardWarps), is_loader(warp == kLoaderWarp),
          loader(params) {}

  protected:
    using T = typename Config::T;
    using Scores = typename Config::Scores;
    static constexpr int kScoreFragments = sizeof(Scores) / sizeof(AccFragment);
    static constexpr int kLoaderWarp = kBackwardWarps; // the second warpgroup is the last to read a stage

    const Params &params;
    const ak_attention &p;
    typename Config::Smem &smem = Config::smem();
    int index;
    bool is_loader;
    Loader<Config> loader;
    float scale = score_scale(p, sequence(), smem.work.kv_head);
    float v_scale = value_scale(p, sequence(), smem.work.kv_head);

    DEVICE const ak_sequence &sequence() const { return smem.work.sequence; }

    // Which 64 of the CTA's keys this warpgroup has, and which slice of the channels.
    DEVICE int key_tile() const { return Config::kKeyTiles > 1 ? index : 0; }
    DEVICE int slice() const { return Config::kSlices > 1 ? index : 0; }

    DEVICE int first_key() const { return smem.work.token + key_tile() * kWgmmaRows; }

    // For wgmma's descriptors, which would otherwise be kept in registers through the main loop.
    static DEVICE int uniform(int x) { return shfl(opaque(x), 0); }

    // Fills the stages, and waits for K and V.
    DEVICE void start_loading() {
        if (is_loader) loader.start();
        sync_warp();
        smem.kv_full.wait(0);
        int end = (key_tile() + 1) * kWgmmaRows;
        int begin = shfl(ak_max(sequence().kv.length - smem.work.token, end - kWgmmaRows), 0);
        if (slice() == 0) {
            zero_rows(smem.K, begin, end);
            zero_rows(smem.V, begin, end);
        }
        fence_proxy_async();
    }

    // For tile n of a stage that is full.
    DEVICE Path path_of(int stage, int n) const {
        int flags = smem.tiles[stage][n].flags;
        bool is_full = own_flags(flags) == AK_TILE_VISIBLE;
        Path path = is_full ? kPlain : kBandMask;
        if (params.needs_general_softmax | smem.lse_delta[stage][n].has_huge_lse() | !(is_full || params.has_band_mask))
            path = kGeneral;
        if (is_empty(flags)) path = kBandMask;
        return flags ? path : kNoStep;
    }

    // One warpgroup zeroes a short tile's rows past the sequence's end.
    DEVICE void zero_missing_queries(int stage, int n) {
        int queries = shfl(smem.origin.length - smem.tiles[stage][n].query, 0);
        zero_rows(smem.Q[stage], n * kTileQueries + queries, (n + 1) * kTileQueries);
        zero_rows(smem.dO[stage], n * kTileQueries + queries, (n + 1) * kTileQueries);
        fence_proxy_async();
    }

    // S^T = K Q^T, or dP^T = V dO^T
    template <int kFragments, typename Keys, typename Queries>
    DEVICE void issue_scores(AccFragment (&scores)[kFragments], const Keys &keys, const Queries &queries) const {
        constexpr bool kTransposed = false;
        int key_row = uniform(key_tile()) * kWgmmaRows;
        int query_row = Config::kSlices > 1 ? uniform(index) * 16 * kFragments : 0;
        wgmma_fence();
        unrolled_for (int d = 0; d < Keys::kChannels; d += 16) {
            int column = Keys::column_of(d);
            Wgmma<T, kFragments>::template issue<kTransposed>(scores, keys.descriptor(key_row, column),
                                                              queries.descriptor(query_row, column), d > 0);
        }
        wgmma_commit();
    }

    // In place, for tile n of the stage: S becomes P, and dP becomes dS.
    DEVICE void apply_softmax(Scores &S, Scores &dP, int stage, int n, Path path) const {
        SoftmaxBackward<Config> softmax = {p, sequence(), {}, smem.masks[index][n], smem.lse_delta[stage][n]};
        const QueryTile &tile = smem.tiles[stage][n];
        auto apply_plain = [&] {
            softmax.apply_plain(S, dP, scale, v_scale);
            if (!warp_any(path == kBandMask)) return;
            // An empty tile is masked as if it lay past the last key.
            softmax.tile = {tile.head, tile.query, is_empty(tile.flags) ? sequence().kv.length : first_key()};
            softmax.mask_band(S, dP);
        };
        if (warp_any(path == kGeneral)) {
            softmax.tile = {tile.head, tile.query, first_key(), own_flags(shfl(tile.flags, 0))};
            softmax.template apply<ScoreGradient::kBeforeSoftcap>(S, dP, scale, v_scale);
        } else if (p.dropout.threshold) {
            ScoreTile of_warp = {tile.head, tile.query + Config::first_column(), first_key() + 16 * Config::warp()};
            KeepBits<kScoreFragments> keep(p, sequence().index, of_warp);
            keep.apply(dP);
            apply_plain();
            keep.apply(S);
        } else {
            apply_plain();
        }
    }

    // The warp's fragment j of P^T or dS^T.
    template <typename Tile>
    DEVICE void store_scores(Tile &to, int j, const OperandFragment &fragment, int lane) const {
        int row = 16 * (Config::kKeyTiles > 1 ? warp_id() : Config::warp()) + lane % 16;
        stmatrix_x4(to.at(row, Config::first_column() + 16 * j + lane / 16 * 8), fragment.pairs);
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

    // Only the other warpgroup's keys are visible, or the tile only fills its step.
    DEVICE bool is_empty(int tile_flags) const { return !(own_flags(tile_flags) & AK_TILE_VISIBLE); }
};

} // namespace ak::sm90::fused
