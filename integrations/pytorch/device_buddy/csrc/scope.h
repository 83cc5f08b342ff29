// The label and the budget of a thread's tensors.

#pragma once

#include <atomic>
#include <optional>

#include "budget.h"

namespace device_buddy {

class Scope {
  public:
    static std::shared_ptr<Budget> open_budget() {
        return innermost_ ? innermost_->budget_ : nullptr;
    }

    static void begin_label(std::string label) { begin(open_budget(), std::move(label)); }

    static void begin_budget(std::shared_ptr<Budget> budget) {
        // Its tensors would escape any open budget that it does not nest in.
        auto open = open_budget(), around = budget;
        while (around && around != open) around = around->outer;
        TORCH_CHECK(around == open, "device-buddy: the budget \"", budget->name,
                    "\" was not made within the open budget \"", open->name, "\"");
        begin(std::move(budget), innermost_ ? innermost_->label_ : std::nullopt);
    }

    static void end() {
        TORCH_CHECK(innermost_, "device-buddy: this thread has no scope to end");
        delete std::exchange(innermost_, innermost_->outer_);
        open_in_process_ -= 1;
    }

    // A thread's own variable costs a call in a shared library, so the count is read first.
    static bool is_any_open() {
        return open_in_process_.load(std::memory_order_relaxed) > 0 && innermost_;
    }

    // The handle on `pool` that the calling thread allocates through.
    static DbHandle handle_on(DbHandle pool) {
        return is_any_open() ? innermost_->within(pool) : pool;
    }

  private:
    Scope(std::shared_ptr<Budget> budget, std::optional<std::string> label)
        : budget_(std::move(budget)), label_(std::move(label)), outer_(innermost_) {}

    static void begin(std::shared_ptr<Budget> budget, std::optional<std::string> label) {
        innermost_ = new Scope(std::move(budget), std::move(label));
        open_in_process_ += 1;
    }

    DbHandle within(DbHandle pool) {
        DbHandle around = budget_ ? budget_->handle_on(pool) : pool;
        if (!label_) return around;
        Handle& handle = labelled_[pool];
        if (handle == 0) handle = Handle::from(db_labelled, around, label_->c_str());
        return handle;
    }

    // A plain pointer, so that tensors can still be made while the thread ends.
    static inline thread_local Scope* innermost_ = nullptr;
    static inline std::atomic<size_t> open_in_process_ = 0;

    std::shared_ptr<Budget> budget_;
    std::optional<std::string> label_;
    Scope* outer_;
    std::unordered_map<DbHandle, Handle> labelled_;
};

}  // namespace device_buddy
