// Installs device-buddy's allocators in PyTorch. Define `DB_TORCH_WITHOUT_CUDA` for a build of
// PyTorch that has no CUDA.

#include "cpu_allocator.h"
#include "device_buddy_torch.h"
#ifndef DB_TORCH_WITHOUT_CUDA
#include "cuda_allocator.h"
#endif

namespace device_buddy {
namespace {

template <typename Work>
const char* text_of_failure(Work work) noexcept {
    static thread_local std::string text;
    try {
        work();
        return nullptr;
    } catch (const c10::Error& error) {
        text = error.what_without_backtrace();
    } catch (const std::exception& error) {
        text = error.what();
    }
    return text.c_str();
}

#ifdef DB_TORCH_WITHOUT_CUDA

void use_for_cuda(const DbOptions&) { TORCH_CHECK(false, "this build of PyTorch has no CUDA"); }

template <typename Call>
void on_idle_devices(Call) {}

#else

void use_for_cuda(const DbOptions& options) {
    if (CudaAllocator::installed) return;
    native::CUDAAllocator* earlier = native::get();
    // Asking for a device's properties starts the allocator too, and that does no harm.
    int devices = earlier->initialized() ? c10::cuda::device_count() : 0;
    for (int index = 0; index < devices; index++) {
        auto reserved =
            earlier->getDeviceStats(static_cast<c10::DeviceIndex>(index)).reserved_bytes[0];
        TORCH_CHECK(reserved.current == 0 && reserved.allocated == 0,
                    "PyTorch's own allocator has handed out CUDA memory already. Put device-buddy "
                    "in its place "
                    "before the first CUDA tensor is made, such as right after the imports");
    }
    TORCH_CHECK(
        devices == 0 || !earlier->isHistoryEnabled(),
        "PyTorch's own allocator is recording its history. Put device-buddy in its place first");
    auto* allocator = CudaAllocator::installed = new CudaAllocator(options);
    allocator->init(devices);
    for (int index = 0; index < devices; index++) {
        auto device = static_cast<c10::DeviceIndex>(index);
        if (double share = earlier->getMemoryFraction(device); share < 1)
            allocator->setMemoryFraction(share, device);
    }
    native::allocator = allocator;
    c10::SetAllocator(c10::kCUDA, allocator, UINT8_MAX);
}

template <typename Call>
void on_idle_devices(Call call) {
    if (!CudaAllocator::installed) return;
    CudaAllocator::installed->for_each_device([&](Device& device) {
        TORCH_CHECK(device.collect(), "device-buddy cannot wait for a device during a capture");
        check(call(device.pool));
    });
}

#endif

}  // namespace
}  // namespace device_buddy

using namespace device_buddy;

const char* db_torch_use_for_cuda(bool is_checked) {
    return text_of_failure([&] { use_for_cuda({0, is_checked}); });
}

const char* db_torch_use_for_cpu(bool is_checked) {
    return text_of_failure([&] {
        if (CpuAllocator::installed) return;
        CpuAllocator::installed = new CpuAllocator({0, is_checked});
        c10::SetCPUAllocator(CpuAllocator::installed, UINT8_MAX);
    });
}

const char* db_torch_begin_label(const char* name) {
    return text_of_failure([&] {
        TORCH_CHECK(name, "the name is null");
        Scope::begin_label(name);
    });
}

struct DbTorchBudget : std::shared_ptr<Budget> {};

const char* db_torch_new_budget(const char* name, size_t limit, DbTorchBudget** budget) {
    return text_of_failure([&] {
        TORCH_CHECK(name && budget, "a pointer argument is null");
        *budget = new DbTorchBudget{std::make_shared<Budget>(name, limit, Scope::open_budget())};
    });
}

const char* db_torch_delete_budget(DbTorchBudget* budget) {
    return text_of_failure([&] { delete budget; });
}

const char* db_torch_begin_budget(const DbTorchBudget* budget) {
    return text_of_failure([&] {
        TORCH_CHECK(budget, "the budget is null");
        Scope::begin_budget(*budget);
    });
}

const char* db_torch_end_scope() { return text_of_failure(Scope::end); }

const char* db_torch_sleep(bool keeps_contents) {
    return text_of_failure(
        [&] { on_idle_devices([&](DbHandle pool) { return db_sleep(pool, keeps_contents); }); });
}

const char* db_torch_wake() {
    return text_of_failure([] { on_idle_devices(db_wake); });
}

const char* db_torch_check() {
    return text_of_failure([] {
        if (CpuAllocator::installed) check(db_check(CpuAllocator::installed->pool));
        on_idle_devices(db_check);
    });
}

const char* db_torch_trim_cpu() {
    return text_of_failure([] {
        if (CpuAllocator::installed) check(db_trim(CpuAllocator::installed->pool));
    });
}
