// The counts of served and declined ops, and the lines that report them.
#include "statistics.h"

#include <cstdio>
#include <map>
#include <mutex>
#include <string>

namespace {

class statistics {
  public:
    void add(ggml_op op, refusal reason) {
        const std::lock_guard<std::mutex> lock(mutex); // a process may compute several graphs at once
        op_counts &of_op = counts[op];
        if (reason) {
            of_op.declined++;
            of_op.reasons[reason]++;
        } else {
            of_op.served++;
        }
    }

    ~statistics() {
        for (const auto &[op, of_op] : counts) {
            std::fprintf(stderr, "attnkit: %s: served %lld, declined %lld\n", ggml_op_name(op), of_op.served,
                         of_op.declined);
            for (const auto &[reason, count] : of_op.reasons)
                std::fprintf(stderr, "attnkit:   %lld because %s\n", count, reason.c_str());
        }
    }

  private:
    struct op_counts {
        long long served = 0;
        long long declined = 0;
        std::map<std::string, long long> reasons;
    };

    std::mutex mutex;
    std::map<ggml_op, op_counts> counts;
};

statistics of_process;

} // namespace

void count_op(ggml_op op, refusal reason) { of_process.add(op, reason); }
