// The counts of one device's tensors that PyTorch's statistics have and the pool's do not.

#pragma once

#include <atomic>
#include <cstdint>

namespace device_buddy {

class Counts {
  public:
    struct Totals {
        int64_t blocks, bytes, rounded_bytes, live_blocks;
    };

    void add(size_t bytes) {
        bool is_own = is_first_thread();
        Share& share = is_own ? first_ : others_;
        increase(share.blocks, 1, is_own);
        increase(share.bytes, static_cast<int64_t>(bytes), is_own);
        increase(share.rounded_bytes, static_cast<int64_t>(bytes + -bytes % ALIGNMENT), is_own);
        increase(share.live_blocks, 1, is_own);
        int64_t live = sum(&Share::live_blocks), peak = peak_blocks();
        while (live > peak && !peak_blocks_.compare_exchange_weak(peak, live, RELAXED)) {
        }
    }

    void remove() {
        bool is_own = is_first_thread();
        increase((is_own ? first_ : others_).live_blocks, -1, is_own);
    }

    Totals totals() const {
        return {sum(&Share::blocks), sum(&Share::bytes), sum(&Share::rounded_bytes),
                sum(&Share::live_blocks)};
    }

    int64_t peak_blocks() const { return peak_blocks_.load(RELAXED); }
    void reset_peak() { peak_blocks_ = sum(&Share::live_blocks); }

  private:
    using Count = std::atomic<int64_t>;

    struct Share {
        Count blocks = 0, bytes = 0, rounded_bytes = 0, live_blocks = 0;
    };

    static constexpr size_t ALIGNMENT = 256;
    static constexpr auto RELAXED = std::memory_order_relaxed;

    // A count that has one writer needs no locked instruction.
    static void increase(Count& count, int64_t amount, bool is_own) {
        if (is_own) {
            count.store(count.load(RELAXED) + amount, RELAXED);
        } else {
            count.fetch_add(amount, RELAXED);
        }
    }

    int64_t sum(Count Share::* count) const {
        return (first_.*count).load(RELAXED) + (others_.*count).load(RELAXED);
    }

    // Another thread can have that pointer only once the first has ended.
    bool is_first_thread() const { return __builtin_thread_pointer() == first_thread_; }

    const void* const first_thread_ = __builtin_thread_pointer();
    Share first_, others_;
    Count peak_blocks_ = 0;
};

}  // namespace device_buddy
