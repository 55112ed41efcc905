// The thread pool, and each thread's scratch memory.
//
// Which thread runs a task is left to chance, so a result may depend on how the work was cut into
// tasks but never on the thread. That is what gives the same bits for a given thread count.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <type_traits>

#include "abi.h"

namespace threads {

// The size of the pool, the caller included, which never changes. Within `run_side_by_side` it is 1.
int count();

// False if this thread runs all of its kernels' tasks itself.
bool has_company();

// Which of the calling thread's jobs the pool takes part in. No result depends on it.
enum Sharing : int { kAllJobs, kLongJobs, kNoJobs };

// While it lasts, this thread's jobs are part of work that would take it about this long. Other jobs count as long.
class Expected {
public:
    explicit Expected(double nanoseconds);
    ~Expected();
    Expected(const Expected&) = delete;

private:
    Sharing before_;
};

// How many threads pay off for work that takes one thread about this long.
inline int worthwhile(double nanoseconds) {
    constexpr double kLeastShare = 1200, kHandOver = 150;  // the caller hands out the shares one by one
    if (nanoseconds < 2 * kLeastShare) return 1;
    return static_cast<int>(std::min({double(count()), nanoseconds / kLeastShare, std::sqrt(nanoseconds / kHandOver)}));
}

// Into how many tasks to cut a thread's share of about this length. Cores that other work slows down
// then lose some of their tasks to the rest.
inline int64_t pieces(double nanoseconds) {
    constexpr double kLeastPiece = 16000, kMostPieces = 8;
    return static_cast<int64_t>(std::clamp(nanoseconds / kLeastPiece, 1.0, kMostPieces));
}

constexpr size_t kLargestBody = 304;

using Task = void (*)(const void* body, int64_t task);
void run(int64_t tasks, Task task, const void* body, size_t body_bytes);

// Calls body(0) to body(tasks - 1), and returns when all have. Thread i starts on the i-th run of
// consecutive tasks, so kernels that cut their data in order find it in the same core's cache.
// Workers fetch a copy of `body` in one go. What it captures by reference costs each a further cache miss.
template <class Body>
OPRUNTIME_INLINE void parallel_for(int64_t tasks, const Body& body) {
    static_assert(std::is_trivially_copyable_v<Body> && sizeof(Body) <= kLargestBody && alignof(Body) <= 16);
    const Task task = [](const void* copy, int64_t index) { (*static_cast<const Body*>(copy))(index); };
    if (tasks == 1) task(&body, 0);
    else run(tasks, task, &body, sizeof body);
}

struct Range {
    int64_t begin, end;
};

// The `part`-th of `parts` nearly equal runs of [0, size), which start at multiples of `grain`.
// The longer runs are spread evenly, so a thread has the same elements however many pieces they are cut into.
inline Range share(int64_t size, int64_t part, int64_t parts, int64_t grain = 1) {
    if (parts == 1) return {0, size};
    const int64_t grains = ceil_div(size, grain);
    const auto start = [&](int64_t index) { return std::min(size, ceil_div(grains * index, parts) * grain); };
    return {start(part), start(part + 1)};
}

// A kernel's own scratch stays valid while its tasks, some of them on the same thread, use theirs.
enum class Owner { kKernel, kTask };

// This thread's memory, aligned to 64 and valid until it next asks for the same owner. Null if there is none left.
void* scratch(Owner owner, size_t bytes);

// Runs tasks that return false if they find no scratch memory.
template <class Body>
int run_tasks(int64_t tasks, const Body& body) {
    std::atomic<Outcome> outcome{kDone};
    parallel_for(tasks, [&](int64_t task) {
        if (!body(task)) outcome = kOutOfMemory;
    });
    return outcome;
}

}  // namespace threads
