// The fused SSD scan. A block takes 64 channels of one head, a span of tokens at a time. With decays summed as
// logarithms L, token t's output is exp(L[t]) * S . C[t] plus the sum over s <= t of mix[t][s] * x[s], where
// mix[t][s] = exp(L[t] - L[s]) * d[s] * C[t] . B[s].
//
// Four keeper warps each hold 16 rows of the state S in registers, where they are also the left operand, so outputs
// come transposed. Four mixer warps run ahead of them, with the loads and all that does not depend on S.
#pragma once

#include "gpu/f32_tile.cuh"
#include "gpu/loader.cuh"
#include "gpu/scan_walk.cuh"
#include "gpu/strip.cuh"

namespace ak {

constexpr int kScanChannels = 64, kKeepers = kScanChannels / 16, kScanThreads = 2 * kKeepers * kLanes;

struct ScanJob {
    ak_ssd problem;
    int32_t reach;
    bool prepares; // the first of two launches
    bool direct_x, direct_bc, aligned_out;
    float *carries; // [cut][head][slice]: a state, as the lanes hold it, and the logarithm of its stretch's decay
};

constexpr int carry_floats(int width) { return kScanChannels * width + 4; }

template <typename T, int kWidth, int kSpan, bool kPipelined> struct Scan {
    static constexpr int kStrips = kSpan / 16, kMixerThreads = kKeepers * kLanes, kCarryFloats = carry_floats(kWidth);
    using Matrix = Tile<T>;
    using Channels64 = SharedRows<T, kSpan, kScanChannels>;

    struct Loaded {
        SharedRows<T, kSpan, kWidth> B, C;
        Channels64 x;
        float step[kSpan], log[kSpan]; // the second in base 2
    };
    struct Mixed {
        SharedRows<T, kSpan, kSpan> mix;
        Channels64 weighted; // x, as it enters the state
        float kept[kSpan];
    };
    struct Shared {
        Loaded loaded[kPipelined ? 3 : 1];
        Mixed mixed[kPipelined ? 2 : 1];
        SharedRows<float, kSpan, kScanChannels> y;
    };

    // Takes each span through the three phases, which get the slots of Shared to use. `load` returns its second half.
    template <typename Load, typename Mix, typename Keep>
    static DEVICE void for_each_span(const ak_ssd &p, ScanWalk &walk, Load load, Mix mix, Keep keep) {
        Span loading, mixing = {}, keeping = {};
        for (uint32_t n = 0;; n++, keeping = mixing, mixing = loading) {
            loading = walk.next(p, kSpan);
            if (!kPipelined) keeping = mixing = loading;
            if (!loading.real && !mixing.real && !keeping.real) return;
            auto finish_load = load(loading, kPipelined ? n % 3 : 0);
            if (!kPipelined) finish_load(), __syncthreads();
            if (mixing.real) mix(kPipelined ? (n - 1) % 3 : 0, kPipelined ? (n - 1) % 2 : 0);
            if (!kPipelined) __syncthreads();
            if (keeping.real) keep(keeping, kPipelined ? (n - 2) % 3 : 0, kPipelined ? n % 2 : 0);
            if (kPipelined) finish_load();
            __syncthreads();
        }
    }

    class Mixer {
      public:
        DEVICE Mixer(const ScanJob &job, Shared &shared, int head)
            : job(job), p(job.problem), shared(shared), head(head) {}

        DEVICE void run(ScanWalk walk) {
            for_each_span(
                p, walk,
                [&](Span span, int slot) {
                    if (span.real) start_loads(span, shared.loaded[slot]);
                    return [this, span, slot] {
                        if (span.real && !strip) sum_decays(span, shared.loaded[slot]);
                        await_copies();
                    };
                },
                [&](int from, int to) { mix(shared.loaded[from], shared.mixed[to]); }, [](Span, int, int) {});
        }

      private:
        static constexpr int kOwnTokens = (kSpan + kLanes - 1) / kLanes;

        const ScanJob &job;
        const ak_ssd &p;
        Shared &shared;
        int head, group = head / p.group, strip = warp_id() - kKeepers;
        float A = ak_value_of(&p.A, 0, 0, head) * AK_LOG2E, bias = ak_value_of(&p.dt_bias, 0, 0, head);
        uint32_t dt[kOwnTokens]; // as stored, so that nothing waits for it yet

        DEVICE void start_loads(Span span, Loaded &to) {
            auto load = [&](auto &rows, const ak_rows &from, int index, Channels channels) {
                const char *first = ak_row(&from, 0, span.first, index);
                load_rows<kMixerThreads>(
                    rows, channels, [&](int r) { return r < span.count; },
                    [&](int r) { return first + r * from.token; });
            };
            unrolled_for (int i = 0; i < kOwnTokens; i++)
                if (int t = lane_id() * kOwnTokens + i; !strip && t < span.count) {
                    const char *entry = ak_row(&p.dt, 0, span.first + t, head);
                    dt[i] = p.dt.type == AK_F32 ? *reinterpret_cast<const uint32_t *>(entry)
                                                : *reinterpret_cast<const uint16_t *>(entry);
                }
            load(to.x, p.x, head, {p.x.type, static_cast<int>(blockIdx.y) * kScanChannels, p.head_size, job.direct_x});
            load(to.B, p.B, group, {p.B.type, 0, p.state_size, job.direct_bc});
            if (!job.prepares) load(to.C, p.C, group, {p.C.type, 0, p.state_size, job.direct_bc});
        }

        // Bounding each logarithm keeps a huge decay from swallowing the small ones after it.
        DEVICE void sum_decays(Span span, Loaded &to) const {
            float steps[kOwnTokens], logs[kOwnTokens], total = 0;
            unrolled_for (int i = 0; i < kOwnTokens; i++) {
                float given = p.dt.type == AK_F32 ? bit_cast<float>(dt[i]) : unpack(p.dt.type, dt[i]);
                steps[i] = lane_id() * kOwnTokens + i < span.count ? ak_time_step(&p, given + bias) : 0;
                logs[i] = total += fmaxf(steps[i] * A, -100);
            }
            float before = running_sum(total) - total;
            unrolled_for (int i = 0; i < kOwnTokens; i++)
                if (int t = lane_id() * kOwnTokens + i; t < kSpan) to.step[t] = steps[i], to.log[t] = before + logs[i];
        }

        DEVICE void mix(Loaded &in, Mixed &out) const {
            constexpr int kRowQuads = kScanChannels / 4;
            for (int n = threadIdx.x - kMixerThreads; n < kSpan * kRowQuads; n += kMixerThreads) {
                int t = n / kRowQuads, channel = n % kRowQuads * 4;
                float weight = in.step[t] * fast_exp2(in.log[kSpan - 1] - in.log[t]);
                Quad x =
                    read_quad(kType<T>, reinterpret_cast<const char *>(in.x.at(t, 0)), channel, kScanChannels, true);
                unrolled_for (float &value : x.values) value *= weight;
                store_quad(kType<T>, reinterpret_cast<char *>(out.weighted.at(t, 0)), channel, kScanChannels, x, true);
            }
            if (int t = threadIdx.x - kMixerThreads; t < kSpan) out.kept[t] = fast_exp2(in.log[t]);
            if (strip >= kStrips || job.prepares) return;

            Block sums[kStrips] = {};
#pragma unroll Matrix::kUnroll
            for (int n = 0; n < kWidth; n += 16) {
                auto C = Matrix::load_left(in.C.at(16 * strip, n), in.C.kStride);
                unrolled_for (int s = 0; s < kStrips; s++)
                    if (s <= strip)
                        Matrix::multiply_add(sums[s], C, Matrix::load_keys(in.B.at(16 * s, n), in.B.kStride));
            }
            unrolled_for (int s = 0; s < kStrips; s++) {
                if (s > strip) break;
                unrolled_for (int r = 0; r < Block::kRows; r++) {
                    int t = 16 * strip + Block::row(r);
                    unrolled_for (int c = 0; c < Block::kColumns; c++) {
                        int from = 16 * s + Block::first_column() + Block::column_step(c);
                        sums[s](r, c) =
                            from > t ? 0 : sums[s](r, c) * in.step[from] * fast_exp2(in.log[t] - in.log[from]);
                    }
                    sums[s].store_row(kType<T>, reinterpret_cast<char *>(out.mix.at(t, 16 * s)), r, 16);
                }
            }
        }
    };

    class Keeper {
      public:
        DEVICE Keeper(const ScanJob &job, Shared &shared, int head)
            : job(job), p(job.problem), shared(shared), head(head) {}

        DEVICE void run(ScanWalk walk) {
            if (!walk.resumes) move_state<false>(p.initial, ak_owner_of(&p, walk.chunk));
            if (walk.resumes && !job.prepares) gather_carries(walk.cut - 1);
            float log = walk.resumes ? 0 : -INFINITY;
            for_each_span(
                p, walk, [](Span, int) { return [] {}; }, [](int, int) {},
                [&](Span span, int loaded, int mixed) {
                    if (!job.prepares) find_outputs(span, shared.loaded[loaded], shared.mixed[mixed]);
                    advance(shared.loaded[loaded], shared.mixed[mixed]);
                    log += shared.loaded[loaded].log[kSpan - 1];
                    if (span.ends_chunk && !job.prepares) store_states(span.chunk);
                });
            if (!job.prepares || !walk.was_cut()) return;
            float *carry = carry_at(walk.cut);
            each_value(carry, [](float &own, float &kept) { kept = own; });
            if (!threadIdx.x) carry[kCarryFloats - 1] = log;
        }

      private:
        const ScanJob &job;
        const ak_ssd &p;
        Shared &shared;
        int head, own = 16 * warp_id(),
                  channel = blockIdx.y * kScanChannels + own; // the warp's first, in the block and the head
        Block state[kWidth / 16] = {};
        Quad skip = read_skip();

        // A lane stores the same four channels of every token.
        static DEVICE int quad_column() { return lane_id() % 4 * 4; }

        DEVICE Quad read_skip() const {
            Quad D;
            unrolled_for (int i = 0; i < 4; i++)
                D.values[i] = ak_value_of(&p.D, 0, ak_min(channel + quad_column() + i, p.head_size - 1), head);
            return D;
        }

        DEVICE void find_outputs(Span span, Loaded &in, Mixed &mixed) {
            Block y[kStrips] = {};
            unrolled_for (int n = 0; n < kWidth / 16; n++) {
                auto left = Matrix::as_left(state[n]);
                unrolled_for (int t = 0; t < kStrips; t++)
                    Matrix::multiply_add(y[t], left, Matrix::load_keys(in.C.at(16 * t, 16 * n), in.C.kStride));
            }
            for_each(y, [&](float &sum, int, int step) { sum *= mixed.kept[Block::first_column() + step]; });
            unrolled_for (int s = 0; s < kStrips; s++) {
                auto x = Matrix::load_left_transposed(in.x.at(16 * s, own), in.x.kStride);
                unrolled_for (int t = s; t < kStrips; t++)
                    Matrix::multiply_add(y[t], x, Matrix::load_keys(mixed.mix.at(16 * t, 16 * s), mixed.mix.kStride));
            }
            for_each(y, [&](float &sum, int r, int step) {
                *shared.y.at(Block::first_column() + step, own + Block::row(r)) = sum;
            });
            sync_lanes();
            if (job.aligned_out)
                store_outputs<true>(span, in);
            else
                store_outputs<false>(span, in);
        }

        // Aligned rows also have the compute type.
        template <bool kAligned> DEVICE void store_outputs(Span span, Loaded &in) const {
            constexpr int kTokens = kLanes / 4;
            [[maybe_unused]] constexpr int kUnroll = kAligned ? kSpan / kTokens : 1;
            int first = lane_id() / 4, column = channel + quad_column(), type = kAligned ? kType<T> : p.out.type;
            char *out = ak_row(&p.out, 0, span.first + first, head);
            const char *z = ak_row(&p.z, 0, span.first + first, head);
#pragma unroll kUnroll
            for (int t = 0; t < kSpan; t += kTokens) {
                int size = first + t < span.count ? p.head_size : 0;
                Quad y = *reinterpret_cast<const Quad *>(shared.y.at(first + t, own + quad_column()));
                Quad x = read_quad(kType<T>, reinterpret_cast<const char *>(in.x.at(first + t, own)), quad_column(), 16,
                                   true);
                unrolled_for (int i = 0; i < 4; i++) y.values[i] += skip.values[i] * x.values[i];
                if (p.z.data) {
                    Quad gates = read_quad(type, z + t * p.z.token, column, size, kAligned);
                    unrolled_for (int i = 0; i < 4; i++) y.values[i] = gate(y.values[i], gates.values[i]);
                }
                store_quad(type, out + t * p.out.token, column, size, y, kAligned);
            }
        }

        DEVICE void advance(Loaded &in, Mixed &mixed) {
            float kept = mixed.kept[kSpan - 1];
            for_each(state, [&](float &s, int, int) { s *= kept; });
            unrolled_for (int s = 0; s < kSpan; s += 16) {
                auto x = Matrix::load_left_transposed(mixed.weighted.at(s, own), mixed.weighted.kStride);
                unrolled_for (int n = 0; n < kWidth / 16; n++)
                    Matrix::multiply_add(state[n], x, Matrix::load_values(in.B.at(s, 16 * n), in.B.kStride));
            }
        }

        template <bool kStores> DEVICE void move_state(const ak_pool &pool, int n) {
            char *first = ak_state_of(&pool, 0, n, head);
            if (!first) return;
            int type = pool.rows.type;
            for_each(state, [&](float &s, int r, int step) {
                int row = channel + Block::row(r), column = Block::first_column() + step;
                char *at = first + row * pool.rows.token;
                if (row >= p.head_size || column >= p.state_size) return;
                if (kStores) write_value(type, at, column, s);
                if (!kStores)
                    s = type == AK_F32 ? reinterpret_cast<float *>(at)[column]
                                       : unpack(type, reinterpret_cast<uint16_t *>(at)[column]);
            });
        }

        // One loop serves the raw state, as number -1, and the final ones.
        DEVICE void store_states(int chunk) {
#pragma unroll 1
            for (int b = -1; b < p.batch; b = next_ending(chunk, b + 1))
                move_state<true>(b < 0 ? p.raw : p.final, b < 0 ? chunk : b);
        }

        DEVICE int next_ending(int chunk, int from) const {
            if (!p.last_chunks.data) return from <= chunk ? chunk : p.batch;
            for (; from < p.batch; from += kLanes)
                if (int lane = first_lane(from + lane_id() < p.batch &&
                                          ak_int_at(&p.last_chunks, 0, from + lane_id(), 0) == chunk);
                    lane >= 0)
                    return from + lane;
            return p.batch;
        }

        DEVICE float *carry_at(int cut) const {
            return job.carries + ((int64_t{cut - 1} * p.heads + head) * gridDim.y + blockIdx.y) * kCarryFloats;
        }

        template <typename Visit> DEVICE void each_value(float *carry, Visit visit) {
            unrolled_for (int n = 0; n < kWidth / 16; n++)
                unrolled_for (int i = 0; i < 256 / kLanes; i++)
                    visit(state[n].values[i], carry[(n * 256 / kLanes + i) * kMixerThreads + threadIdx.x]);
        }

        // Back to the run's start, or until nothing is left of earlier stretches.
        DEVICE void gather_carries(int cut) {
#pragma unroll 1
            for (float log = 0; cut && log > -126; log += carry_at(cut--)[kCarryFloats - 1])
                each_value(carry_at(cut), [factor = fast_exp2(log)](float &own, float &kept) { own += factor * kept; });
        }
    };
};

template <typename T, int kWidth, int kSpan, bool kPipelined>
__global__ void MOST_REGISTERS(255, kScanThreads) scan(KERNEL_ARGUMENT ScanJob job) {
    using Kernel = Scan<T, kWidth, kSpan, kPipelined>;
    if constexpr (Tile<T>::kCompiled && sizeof(typename Kernel::Shared) <= kMostSharedBytes) {
        const ak_ssd &p = job.problem;
        auto &shared = *reinterpret_cast<typename Kernel::Shared *>(pinned_shared());
        int head = blockIdx.x % p.heads;
        ScanWalk walk(p, job.reach, blockIdx.x / p.heads);
        if (!walk.has_spans() || (job.prepares && !walk.may_be_cut(p))) return;
        if (from_lane(warp_id(), 0) < kKeepers)
            typename Kernel::Keeper(job, shared, head).run(walk);
        else
            typename Kernel::Mixer(job, shared, head).run(walk);
    }
}

} // namespace ak
