// PyTorch's interface for a CUDA allocator, over a pool for each device.

#pragma once

#include "snapshot.h"

namespace device_buddy {

namespace native = c10::cuda::CUDACachingAllocator;

class CudaAllocator final : public native::CUDAAllocator {
    using Id = c10::MempoolId_t;
    using Index = c10::DeviceIndex;

  public:
    // Neither it nor its pools are ever destroyed, since tensors outlive static objects.
    static inline CudaAllocator* installed = nullptr;

    explicit CudaAllocator(const DbOptions& options) : options_(options) {}

    template <typename Work>
    void for_each_device(Work work) {
        for (Index index = 0; index < device_count_; index++) {
            if (Device* device = opened(index)) work(*device);
        }
    }

    std::string name() override { return "device-buddy"; }
    void init(int device_count) override { device_count_ = device_count; }
    bool initialized() override { return device_count_ > 0; }

    // Blocks.

    c10::DataPtr allocate(size_t size) override {
        c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
        void* address = allocate_on(size, stream);
        return {address, address, &free, stream.device()};
    }

    void* raw_alloc(size_t size) override {
        return allocate_on(size, c10::cuda::getCurrentCUDAStream());
    }

    void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
        c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream();
        bool is_current = current.stream() == stream;
        return allocate_on(
            size, is_current ? current
                             : c10::cuda::getStreamFromExternal(stream, current.device_index()));
    }

    void raw_delete(void* address) override { check(release(address)); }
    c10::DeleterFnPtr raw_deleter() const override { return &free; }

    void copy_data(void* to, const void* from, size_t size) const override {
        C10_CUDA_CHECK(cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice,
                                       c10::cuda::getCurrentCUDAStream()));
    }

    using CUDAAllocator::recordStream;
    void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
        // Memory that is not ours, such as that of `from_blob`, is its owner's to keep.
        if (!data.get() || data.get_deleter() != &free) return;
        Device& owner = open(data.device().index());
        if (stream.device_index() == owner.index) {
            owner.handle_on(stream);
            check(db_record_stream(owner.pool, data.get(), stream));
        } else {
            owner.record_foreign_stream(data.get(), stream);
        }
    }

    void* getBaseAllocation(void* address, size_t* size) override {
        DbBlock block;
        TORCH_CHECK(find(address, block), "invalid device pointer: ", address);
        if (size) *size = block.size;
        return pointer(block.address);
    }

    // The limit, and idle memory.

    double getMemoryFraction(Index index) override {
        size_t limit = opened(index) ? stats_of(open(index).pool).limit : SIZE_MAX;
        return limit == SIZE_MAX
                   ? 1.0
                   : static_cast<double>(limit) / static_cast<double>(getMemoryInfo(index).second);
    }

    void setMemoryFraction(double fraction, Index index) override {
        TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction,
                    ". Please set within [0, 1].");
        Device& device = open(index);
        auto bytes =
            static_cast<size_t>(fraction * static_cast<double>(getMemoryInfo(index).second));
        device.collect();
        check(db_set_limit(device.pool, fraction == 1 ? SIZE_MAX : bytes));
    }

    void emptyCache(Id) override {
        for_each_device([](Device& device) {
            if (!device.collect()) return;
            if (DbStatus status = db_trim(device.pool); status != DB_ASLEEP) check(status);
        });
    }

    // cuDNN sizes its workspace by this.
    void cacheInfo(Index index, size_t* largest) override {
        size_t idle;
        check(db_trimmable_bytes(open(index).pool, &idle));
        DbStats stats = stats_of(open(index).pool);
        *largest = std::max(
            *largest, idle + std::min(getMemoryInfo(index).first,
                                      stats.limit - std::min(stats.limit, stats.reserved_bytes)));
    }

    bool isEnabled() const override { return true; }
    void enable(bool value) override {
        TORCH_CHECK(
            value,
            "device-buddy cannot be disabled. For memory checkers, set DEVICE_BUDDY_CHECK=isolate");
    }

    // Statistics and history.

    native::DeviceStats getDeviceStats(Index index) override {
        return opened(index) ? open(index).stats() : native::DeviceStats{};
    }

    void resetAccumulatedStats(Index index) override {
        if (Device* device = opened(index)) device->reset_totals();
    }

    void resetPeakStats(Index index) override {
        if (Device* device = opened(index)) device->reset_peaks();
    }

    std::vector<native::StreamSegmentSize> getExpandableSegmentSizes(Index) override { return {}; }

    native::SnapshotInfo snapshot(Id only, bool includes_traces) override {
        native::SnapshotInfo snapshot{};
        for_each_device([&](Device& device) { add_segments(device, history_, snapshot.segments); });
        if (only != Id{0, 0})
            std::erase_if(snapshot.segments,
                          [&](const auto& it) { return it.owner_private_pool_id != only; });
        snapshot.device_traces.resize(device_count_);
        if (includes_traces) history_.copy_to(snapshot);
        return snapshot;
    }

    bool isHistoryEnabled() override { return history_.is_recording(); }

    void recordHistory(bool enabled, native::CreateContextFn gather, size_t most,
                       RecordContext when, bool clears,
                       const std::vector<std::string>& skipped) override {
        history_.configure(enabled, gather, most, when, clears, skipped);
    }

    void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& pairs) override {
        if (history_.is_watching()) history_.annotate(c10::cuda::current_device(), pairs);
    }

    void setUserMetadata(const std::string& metadata) override {
        History::user_metadata = metadata;
    }
    std::string getUserMetadata() override { return History::user_metadata; }

    void attachAllocatorTraceTracker(native::AllocatorTraceTracker tracker) override {
        history_.add_tracker(std::move(tracker));
    }

    void attachOutOfMemoryObserver(native::OutOfMemoryObserver observer) override {
        std::lock_guard lock(mutex_);
        observers_.push_back(std::move(observer));
    }

    // These five override functions that PyTorch 2.11 lacks. No request is rejected ahead of time.
    virtual void attachOomRejectionObserver(std::function<void(int64_t, size_t, size_t, size_t)>) {}
    virtual void markCaptureBegin(Index index) { open(index).private_pools.count_captures(1); }
    virtual void markCaptureEnd(Index index) { open(index).private_pools.count_captures(-1); }
    virtual bool supportsUserMetadata() { return true; }
    virtual std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* address) {
        return history_.origin_of(address).context;
    }

    // Private pools.

    void beginAllocateToPool(Index index, Id id,
                             std::function<bool(cudaStream_t)> filter) override {
        open(index).private_pools.begin_route(id, std::move(filter));
    }

    void endAllocateToPool(Index index, Id id) override { open(index).private_pools.end_route(id); }
    void releasePool(Index index, Id id) override { open(index).private_pools.release(id); }
    int getPoolUseCount(Index index, Id id) override { return open(index).private_pools.uses(id); }

    void createOrIncrefPool(Index index, Id id, std::shared_ptr<CUDAAllocator> allocator) override {
        TORCH_CHECK(!allocator,
                    "device-buddy does not support a MemPool with an allocator of its own");
        open(index).private_pools.retain(id);
    }

    void setUseOnOOM(Index, Id, bool is_used) override {
        TORCH_CHECK(!is_used, "device-buddy does not support a MemPool with use_on_oom");
    }

    bool checkPoolLiveAllocations(Index index, Id id,
                                  const std::unordered_set<void*>& expected) override {
        auto live = blocks_of(open(index).private_pools.save(id));
        auto is_expected = [&](const DbBlock& block) {
            return expected.contains(pointer(block.address));
        };
        return live.size() == expected.size() && std::all_of(live.begin(), live.end(), is_expected);
    }

    std::shared_ptr<native::AllocatorState> getCheckpointState(Index index, Id id) override {
        return std::make_shared<Checkpoint>(id, open(index).private_pools.save(id));
    }

    // To PyTorch, every block of the pool is freed, and every saved one is then allocated.
    native::CheckpointDelta setCheckpointPoolState(
        Index index, std::shared_ptr<native::AllocatorState> state) override {
        auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
        TORCH_CHECK(checkpoint, "device-buddy: the checkpoint is another allocator's");
        Device& device = open(index);
        auto before = blocks_of(device.private_pools.save(checkpoint->id));
        c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(index);
        device.private_pools.restore(checkpoint->id, checkpoint->state, stream);

        native::CheckpointDelta delta;
        for (const DbBlock& block : before) {
            delta.ptrs_freed.push_back(pointer(block.address));
            device.counts.remove();
            if (history_.is_watching()) history_.freed(index, pointer(block.address), block.size);
        }
        for (const DbBlock& block : blocks_of(checkpoint->state)) {
            void* address = pointer(block.address);
            delta.dataptrs_allocd.emplace_back(address, address, &free, stream.device());
            device.counts.add(block.size);
            if (history_.is_watching())
                history_.allocated(index, address, block.size, stream.stream(), checkpoint->id);
        }
        return delta;
    }

    // Other devices and processes.

    // The pool's pages are open to peers already. This is for other memory, and for chunks that
    // come before a peer.
    void enablePeerAccess(Index index, Index peer) override {
        c10::cuda::CUDAGuard guard(index);
        cudaError_t code = cudaDeviceEnablePeerAccess(peer, 0);
        if (code == cudaErrorPeerAccessAlreadyEnabled) {
            (void)cudaGetLastError();
        } else {
            C10_CUDA_CHECK(code);
        }
    }

    cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                            cudaStream_t stream, bool has_peer_access) override {
        if (has_peer_access || to_device == from_device)
            return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
        return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
    }

    native::ShareableHandle shareIpcHandle(void*) override { refuse_sharing(); }
    std::shared_ptr<void> getIpcDevPtr(std::string) override { refuse_sharing(); }

  private:
    struct Checkpoint : native::AllocatorState {
        Checkpoint(Id id, Handle state) : id(id), state(std::move(state)) {}
        Id id;
        Handle state;
    };

    [[noreturn]] static void refuse_sharing() {
        C10_THROW_ERROR(
            NotImplementedError,
            "device-buddy cannot share CUDA tensors between processes. Send them as CPU tensors");
    }

    Device* opened(Index index) { return devices_.at(index).load(std::memory_order_acquire); }

    C10_ALWAYS_INLINE Device& open(Index index) {
        Device* device = opened(index);
        return C10_LIKELY(device) ? *device : open_first(index);
    }

    C10_NOINLINE Device& open_first(Index index) {
        c10::cuda::CUDAGuard guard(index);
        std::lock_guard lock(mutex_);
        if (!opened(index)) {
            auto* device = new Device(index, options_);
            only_device_ = std::exchange(has_opened_any_, true) ? nullptr : device;
            devices_[index] = device;
        }
        return *opened(index);
    }

    Device* find(const void* address, DbBlock& block) {
        Device* owner = nullptr;
        for_each_device([&](Device& device) {
            if (!owner && db_find_block(device.pool, address, &block) == DB_OK) owner = &device;
        });
        return owner;
    }

    C10_ALWAYS_INLINE void* allocate_on(size_t size, const c10::cuda::CUDAStream& stream) {
        if (size == 0) return nullptr;
        Device& device = open(stream.device_index());
        Device::Allocation made = device.allocate(size, stream);
        if (C10_UNLIKELY(made.status != DB_OK)) made = retry(device, size, stream, made.status);
        if (C10_UNLIKELY(history_.is_watching()))
            history_.allocated(device.index, made.address, size, stream.stream(), made.pool);
        if (C10_UNLIKELY(c10::memoryProfilingEnabled()))
            profile(device, made.address, static_cast<int64_t>(size));
        return made.address;
    }

    C10_NOINLINE Device::Allocation retry(Device& device, size_t size, c10::cuda::CUDAStream stream,
                                          DbStatus status) {
        if (status == DB_OUT_OF_MEMORY && device.collect()) {
            device.count_refusal(false);
            Device::Allocation made = device.allocate(size, stream);
            if (made.status == DB_OK) return made;
            status = made.status;
        }
        if (status != DB_OUT_OF_MEMORY) check(status);

        std::string report = db_last_error();
        device.count_refusal(true);
        auto [device_free, total] = getMemoryInfo(device.index);
        DbStats stats = stats_of(device.pool);
        history_.refused(device.index, size, stream.stream(), device_free);
        c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(size), stats.live_bytes,
                                         stats.reserved_bytes, stream.device());
        std::unique_lock lock(mutex_);
        auto observers = observers_;
        lock.unlock();
        for (const auto& observer : observers)
            observer(device.index, size, std::min(total, stats.limit), device_free);
        // Programs look for these first words.
        C10_THROW_ERROR(OutOfMemoryError,
                        c10::str("CUDA out of memory on GPU ", static_cast<int>(device.index),
                                 ". device-buddy: ", report));
    }

    static void profile(Device& device, void* address, int64_t change) {
        DbStats stats = stats_of(device.pool);
        c10::reportMemoryUsageToProfiler(address, change, stats.live_bytes, stats.reserved_bytes,
                                         c10::Device(c10::kCUDA, device.index));
    }

    // A tensor's deleter runs in destructors, so it must not throw. Checked mode reports what it
    // finds by itself.
    static void free(void* address) {
        if (DbStatus status = installed->release(address);
            C10_UNLIKELY(status != DB_OK && status != DB_CORRUPTION)) {
            std::fprintf(stderr, "device-buddy: %s\n", db_last_error());
        }
    }

    DbStatus release(void* address) {
        if (!address) return DB_OK;
        if (C10_UNLIKELY(history_.is_watching() || c10::memoryProfilingEnabled()))
            return release_watched(address);
        if (Device* only = only_device_.load(std::memory_order_acquire)) return only->free(address);
        // A deleter is not told the device, so the thread tries that of its last free first.
        static thread_local Device* last = nullptr;
        DbStatus status = last ? last->free(address) : DB_FOREIGN_ADDRESS;
        for (Index index = 0; C10_UNLIKELY(status == DB_FOREIGN_ADDRESS) && index < device_count_;
             index++) {
            Device* device = opened(index);
            if (device && (status = device->free(address)) != DB_FOREIGN_ADDRESS) last = device;
        }
        return status;
    }

    C10_NOINLINE DbStatus release_watched(void* address) {
        DbBlock block;
        Device* device = find(address, block);
        if (!device) return DB_BAD_ADDRESS;
        // Another thread may get the address at once, so the history hears first.
        if (history_.is_watching()) history_.freed(device->index, address, block.size);
        DbStatus status = device->free(address);
        if (c10::memoryProfilingEnabled())
            profile(*device, address, -static_cast<int64_t>(block.size));
        return status;
    }

    const DbOptions options_;
    std::atomic<int> device_count_ = 0;
    std::array<std::atomic<Device*>, C10_COMPILE_TIME_MAX_GPUS> devices_{};
    std::atomic<Device*> only_device_ = nullptr;
    bool has_opened_any_ = false;
    History history_;
    std::mutex mutex_;
    std::vector<native::OutOfMemoryObserver> observers_;
};

}  // namespace device_buddy
