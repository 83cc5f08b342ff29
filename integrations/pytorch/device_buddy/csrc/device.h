// One device's pool, and its handles on PyTorch's streams.

#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "counts.h"
#include "private_pools.h"
#include "scope.h"

namespace device_buddy {

class Device {
  public:
    struct Allocation {
        DbStatus status;
        void* address = nullptr;
        c10::MempoolId_t pool = {0, 0};
    };

    Device(c10::DeviceIndex index, const DbOptions& options)
        : index(index),
          pool(Handle::from(db_cuda_pool, static_cast<uint32_t>(index), &options)),
          private_pools(index, pool),
          is_checked_(options.is_checked || std::getenv("DEVICE_BUDDY_CHECK")) {}

    // A handle on one of PyTorch's own streams, which are never destroyed. For an external one it
    // is 0.
    C10_ALWAYS_INLINE DbHandle handle_on(const c10::cuda::CUDAStream& stream) {
        // An external stream's id is its handle. PyTorch's own are small numbers.
        auto id = static_cast<uint64_t>(stream.id());
        if (id >= on_streams_.size() || (id != 0 && id % 2 == 0)) return 0;
        DbHandle handle = on_streams_[id].load(std::memory_order_acquire);
        return C10_LIKELY(handle != 0) ? handle : add_stream(id, stream);
    }

    C10_ALWAYS_INLINE Allocation allocate(size_t size, const c10::cuda::CUDAStream& stream) {
        DbHandle own = handle_on(stream);
        Allocation made;
        if (C10_LIKELY(own != 0 && !private_pools.has_routes() && !Scope::is_any_open())) {
            made.status = db_alloc(own, size, &made.address);
        } else {
            made = allocate_slowly(size, stream, own != 0);
        }
        if (C10_LIKELY(made.status == DB_OK)) counts.add(size);
        return made;
    }

    // Notes a use by another device's stream, which the pool cannot mark. The free does that,
    // through a stream of this device.
    void record_foreign_stream(void* address, c10::cuda::CUDAStream stream) {
        std::lock_guard lock(mutex_);
        foreign_uses_[address].insert(stream);
        has_foreign_uses_ = true;
    }

    C10_ALWAYS_INLINE DbStatus free(void* address) {
        if (C10_UNLIKELY(has_foreign_uses_.load(std::memory_order_relaxed)))
            follow_foreign_uses(address);
        if (C10_UNLIKELY(is_checked_)) follow_current_stream(address);
        std::optional<DbStatus> in_capture;
        if (C10_UNLIKELY(private_pools.has_routes()))
            in_capture = private_pools.free_in_capture(address);
        DbStatus status = in_capture ? *in_capture : db_free(pool, address);
        if (C10_LIKELY(status == DB_OK) || status == DB_CORRUPTION) counts.remove();
        return status;
    }

    void count_refusal(bool is_final) { (is_final ? refusals_ : retries_) += 1; }

    // Waits for the device, so that released private pools and the blocks of external streams come
    // back. False in a capture.
    bool collect() {
        return private_pools.close_unused_after([&] { check(db_synchronize(pool)); });
    }

    c10::CachingDeviceAllocator::DeviceStats stats() {
        using c10::CachingAllocator::Stat;
        DbStats now = stats_of(pool);
        std::lock_guard lock(mutex_);
        auto stat = [](size_t current, size_t peak, int64_t added, size_t at_reset) {
            auto value = static_cast<int64_t>(current);
            Stat all{value, static_cast<int64_t>(peak), added,
                     std::max<int64_t>(added + static_cast<int64_t>(at_reset) - value, 0)};
            // There is one kind of block, which counts as large.
            return c10::CachingAllocator::StatArray{all, Stat{}, all};
        };
        Counts::Totals totals = counts.totals();
        int64_t blocks = totals.blocks - reset_.totals.blocks,
                bytes = totals.bytes - reset_.totals.bytes,
                rounded = totals.rounded_bytes - reset_.totals.rounded_bytes;
        auto grown = static_cast<int64_t>(
            now.reserved_bytes - std::min(now.reserved_bytes, reset_.stats.reserved_bytes));
        c10::CachingDeviceAllocator::DeviceStats stats;
        stats.allocation = stats.active =
            stat(totals.live_blocks, counts.peak_blocks(), blocks, reset_.totals.live_blocks);
        stats.allocated_bytes =
            stat(now.live_bytes, now.peak_live_bytes, rounded, reset_.stats.live_bytes);
        size_t active = now.live_bytes + now.fenced_bytes;
        stats.active_bytes =
            stat(active, std::max(active, now.peak_live_bytes), rounded, reset_.stats.live_bytes);
        stats.requested_bytes = stat(now.requested_bytes, now.peak_requested_bytes, bytes,
                                     reset_.stats.requested_bytes);
        stats.reserved_bytes =
            stat(now.reserved_bytes, now.peak_reserved_bytes, grown, reset_.stats.reserved_bytes);
        stats.segment = stat(now.chunks, now.chunks, static_cast<int64_t>(now.chunks), 0);
        stats.num_device_alloc =
            static_cast<int64_t>(now.backend_calls - reset_.stats.backend_calls);
        stats.num_ooms = refusals_;
        stats.num_alloc_retries = retries_;
        stats.max_split_size = -1;
        return stats;
    }

    void reset_totals() {
        DbStats now = stats_of(pool);
        std::lock_guard lock(mutex_);
        reset_ = {counts.totals(), now};
        refusals_ = retries_ = 0;
    }

    void reset_peaks() {
        check(db_reset_peaks(pool));
        counts.reset_peak();
    }

    const c10::DeviceIndex index;
    const Handle pool;
    PrivatePools private_pools;
    Counts counts;

  private:
    C10_NOINLINE DbHandle add_stream(size_t id, cudaStream_t stream) {
        std::lock_guard lock(mutex_);
        if (on_streams_[id] == 0)
            on_streams_[id] = handles_.emplace_back(Handle::from(db_on_stream, pool, stream));
        return on_streams_[id];
    }

    // Checked mode writes to a block at its free. PyTorch's graph trees free their inputs while
    // another stream still reads them, and only order the next owner after it.
    C10_NOINLINE void follow_current_stream(void* address) noexcept try {
        c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(index);
        if (handle_on(stream) != 0 && !PrivatePools::is_capturing(stream))
            db_record_stream(pool, address, stream);
    } catch (const std::exception& error) {
        std::fprintf(stderr, "device-buddy: %s\n", error.what());
    }

    C10_NOINLINE void follow_foreign_uses(void* address) noexcept try {
        std::unique_lock lock(mutex_);
        auto uses = foreign_uses_.extract(address);
        has_foreign_uses_ = !foreign_uses_.empty();
        if (!uses) return;
        if (!follower_) {
            c10::cuda::CUDAGuard guard(index);
            C10_CUDA_CHECK(cudaStreamCreateWithFlags(&follower_, cudaStreamNonBlocking));
            handles_.push_back(Handle::from(db_on_stream, pool, follower_));
        }
        lock.unlock();
        for (c10::cuda::CUDAStream stream : uses.mapped()) {
            c10::cuda::CUDAGuard guard(stream.device_index());
            // A graph's work is ordered by whoever launches it.
            if (PrivatePools::is_capturing(stream)) continue;
            cudaEvent_t event;
            C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
            std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> owner(event, cudaEventDestroy);
            C10_CUDA_CHECK(cudaEventRecord(event, stream));
            C10_CUDA_CHECK(cudaStreamWaitEvent(follower_, event, 0));
        }
        check(db_record_stream(pool, address, follower_));
    } catch (const std::exception& error) {
        // Only a device that has failed gets here, and a deleter must not throw.
        std::fprintf(stderr, "device-buddy: %s\n", error.what());
    }

    C10_NOINLINE Allocation allocate_slowly(size_t size, cudaStream_t stream,
                                            bool does_stream_last) {
        DbHandle handle = Scope::handle_on(pool);
        Allocation made;
        if (auto id = private_pools.allocate(handle, size, stream, does_stream_last, &made.address,
                                             made.status)) {
            made.pool = *id;
            return made;
        }
        made.status = db_alloc_async(handle, size, stream, &made.address);
        // An external stream may be gone by the time of the free, which therefore names none.
        if (made.status == DB_OK && !does_stream_last) {
            made.status = db_record_stream(pool, made.address, stream);
            if (made.status != DB_OK) db_free(pool, made.address);
        }
        return made;
    }

    const bool is_checked_;
    std::array<std::atomic<DbHandle>, 4096> on_streams_{};
    std::atomic<int64_t> refusals_ = 0, retries_ = 0;
    std::mutex mutex_;
    std::vector<Handle> handles_;
    std::unordered_map<void*, std::unordered_set<c10::cuda::CUDAStream>> foreign_uses_;
    std::atomic<bool> has_foreign_uses_ = false;
    cudaStream_t follower_ = nullptr;
    // The figures when the totals were last reset.
    struct {
        Counts::Totals totals;
        DbStats stats;
    } reset_{};
};

}  // namespace device_buddy
