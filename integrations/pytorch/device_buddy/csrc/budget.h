// A limit on some tensors, which has a budget in each pool that they come from.

#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "handle.h"

namespace device_buddy {

class Budget {
  public:
    Budget(std::string name, size_t limit, std::shared_ptr<Budget> outer)
        : name(std::move(name)), outer(std::move(outer)), limit_(limit) {}

    DbHandle handle_on(DbHandle pool) {
        DbHandle around = outer ? outer->handle_on(pool) : pool;
        std::lock_guard lock(mutex_);
        Handle& handle = handles_[pool];
        if (handle == 0) handle = Handle::from(db_budget, around, name.c_str(), limit_);
        return handle;
    }

    const std::string name;
    const std::shared_ptr<Budget> outer;

  private:
    const size_t limit_;
    std::mutex mutex_;
    std::unordered_map<DbHandle, Handle> handles_;
};

}  // namespace device_buddy
