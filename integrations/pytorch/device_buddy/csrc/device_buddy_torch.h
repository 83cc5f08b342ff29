// device-buddy under libtorch. Compile `allocator.cpp` with the program, and link `device_buddy_c`.
//
// Each function returns null, or else the text of its failure, which lasts until the calling
// thread's next one.

#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

// Puts CUDA tensors on a pool for each device. Call it before the first one is made.
const char* db_torch_use_for_cuda(bool is_checked);

// Puts the CPU tensors that are made from now on on a host pool.
const char* db_torch_use_for_cpu(bool is_checked);

// A budget lets its tensors hold `limit` bytes on each device, whichever threads make them. It
// nests in the one that is open on the calling thread, and may be deleted while it is in use.
typedef struct DbTorchBudget DbTorchBudget;
const char* db_torch_new_budget(const char* name, size_t limit, DbTorchBudget** budget);
const char* db_torch_delete_budget(DbTorchBudget* budget);

// Until `db_torch_end_scope`, the calling thread's tensors have this label, or count against this
// budget. Scopes nest.
const char* db_torch_begin_label(const char* name);
const char* db_torch_begin_budget(const DbTorchBudget* budget);
const char* db_torch_end_scope(void);

// Gives the devices' memory back and keeps its addresses. No tensor is used until `db_torch_wake`.
const char* db_torch_sleep(bool keeps_contents);
const char* db_torch_wake(void);

// Verifies every pool, and fails with the first stray write that it finds.
const char* db_torch_check(void);

// Gives the host pool's idle memory back to the system.
const char* db_torch_trim_cpu(void);

#ifdef __cplusplus
}
#endif
