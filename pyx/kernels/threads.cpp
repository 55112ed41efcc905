#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>

namespace threads {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMaxThreads = 256;
// A thread that offers its core to a busy process is without it for milliseconds, so it does not do so at once.
constexpr auto kTimeBeforeYield = std::chrono::microseconds(100);
// Long enough to bridge the serial kernels of a step and the Python between two steps.
constexpr auto kTimeBeforeSleep = std::chrono::microseconds(500);

int pool_size = 1;
thread_local Sharing sharing = kAllJobs;
thread_local bool is_one_of_several = false;  // kernels that run side by side, and so keep all threads busy

class Spinner {
public:
    // Lets a moment pass. Returns about how long this spinner has been waiting.
    Clock::duration wait() {
        constexpr unsigned kSpinsPerLook = 64;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
        if (++spins_ % kSpinsPerLook != 0) return {};
        const auto now = Clock::now();
        if (spins_ == kSpinsPerLook) start_ = now;
        if (now - start_ > kTimeBeforeYield) sched_yield();
        return now - start_;
    }

private:
    uint64_t spins_ = 0;
    Clock::time_point start_;
};

// Keeps a worker off the core of the thread that gives it work. In a virtual machine above all, Linux
// tends to wake a thread on the waker's core, and leaves the two to share it for many milliseconds.
class Placement {
public:
    void follow(pthread_t worker) {
        worker_ = worker;
        exists_ = true;
    }

    void avoid_this_core() {
#if defined(__linux__)
        if (!exists_) return;
        const int core = sched_getcpu();
        if (core == avoided_ || core < 0 || Clock::now() < not_before_) return;
        avoided_ = core;
        not_before_ = Clock::now() + std::chrono::milliseconds(1);  // callers on several cores may be taking turns
        cpu_set_t allowed;
        if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || CPU_COUNT(&allowed) < 2) return;
        CPU_CLR(core, &allowed);
        pthread_setaffinity_np(worker_, sizeof allowed, &allowed);
#endif
    }

private:
    pthread_t worker_{};
    bool exists_ = false;
    [[maybe_unused]] int avoided_ = -1;
    Clock::time_point not_before_{};
};

// How a thread rounds, and whether it flushes denormals to zero, as `torch.set_flush_denormal` makes it do.
// Workers take on the caller's mode, or a result would depend on which thread ran which task.
#if defined(__x86_64__)
constexpr uint64_t kRaisedExceptions = 0x3f;
uint64_t float_mode() { return __builtin_ia32_stmxcsr() & ~kRaisedExceptions; }
void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
uint64_t float_mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
uint64_t float_mode() { return std::fegetround(); }
void set_float_mode(uint64_t mode) { std::fesetround(mode); }
#endif

// Workers read this only after they have claimed a task, which keeps it from changing.
struct alignas(128) Job {
    Task task;
    uint64_t float_mode;
    alignas(16) char body[kLargestBody];

    void prefetch() const {
        for (size_t at = 0; at < offsetof(Job, body) + sizeof body; at += 64) __builtin_prefetch(displaced(this, at));
    }
};

// The tasks that one thread starts on. It takes them from the front, and idle threads from the back.
struct alignas(128) Lane {
    std::atomic<uint64_t> unclaimed{0};  // the first task in the low half, one past the last in the high half

    alignas(128) std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable alarm;
    Placement placement;

    static bool holds_tasks(uint64_t range) { return static_cast<uint32_t>(range) < (range >> 32); }
    bool has_work() const { return holds_tasks(unclaimed.load()); }

    void offer(Range tasks) { unclaimed = static_cast<uint64_t>(tasks.end) << 32 | tasks.begin; }

    // `mode` is this thread's float mode. Returns how many tasks it ran.
    int64_t drain(const Job& job, bool own, uint64_t& mode) {
        int64_t done = 0;
        for (uint64_t range = unclaimed.load(); holds_tasks(range);) {
            const uint64_t rest = own ? range + 1 : range - (uint64_t{1} << 32);
            if (!unclaimed.compare_exchange_weak(range, rest)) continue;
            if (mode != job.float_mode) set_float_mode(mode = job.float_mode);
            job.task(job.body, own ? static_cast<uint32_t>(range) : rest >> 32);
            ++done;
            range = rest;
        }
        return done;
    }

    void await_work() {
        for (Spinner spinner; !has_work();) {
            if (spinner.wait() > kTimeBeforeSleep) return sleep();
        }
    }

    // Returns on any wake-up: the caller may have taken the tasks meanwhile, but more are likely to follow.
    void sleep() {
        std::unique_lock lock(mutex);
        asleep = true;
        if (has_work()) asleep = false;
        alarm.wait(lock, [this] { return !asleep; });
    }

    void wake() {
        if (!asleep) return;
        placement.avoid_this_core();
        {
            std::lock_guard lock(mutex);
            asleep = false;
        }
        alarm.notify_one();
    }
};

// A short job takes little longer than the cache lines that it sends between cores, so they are kept few.
class Pool {
public:
    // Returns false, having run nothing, if another job has the pool.
    bool try_run(int64_t tasks, Task task, const void* body, size_t body_bytes) {
        if (busy_.exchange(true, std::memory_order_acquire)) return false;
        const int width = static_cast<int>(std::min<int64_t>(tasks, pool_size));
        while (started_ < width) start_worker(started_++);
        if (width_.load(std::memory_order_relaxed) != width) width_.store(width, std::memory_order_relaxed);
        job_.task = task;
        job_.float_mode = float_mode();
        std::memcpy(job_.body, body, body_bytes);
        for (int index = 1; index < width; ++index) {
            lanes_[index].offer(share(tasks, index, width));
            lanes_[index].wake();
        }
        awaited_ += tasks - lead(share(tasks, 0, width).end, width);
        for (Spinner spinner; finished_.load(std::memory_order_acquire) != awaited_;) spinner.wait();
        busy_.store(false, std::memory_order_release);
        return true;
    }

private:
    // The caller's work. It needs no claim on the first task. Returns how many tasks it ran.
    int64_t lead(int64_t own_tasks, int width) {
        uint64_t mode = job_.float_mode;
        if (own_tasks > 1) lanes_[0].offer({1, own_tasks});
        job_.task(job_.body, 0);
        int64_t done = 1 + lanes_[0].drain(job_, true, mode);
        __builtin_prefetch(&finished_);
        for (int index = 1; index < width; ++index) {
            const int64_t taken = lanes_[index].drain(job_, false, mode);
            if (taken != 0) lanes_[index].placement.avoid_this_core();  // perhaps its worker is stuck behind us
            done += taken;
        }
        return done;
    }

    void assist(int home, uint64_t& mode) {
        job_.prefetch();
        const int width = width_.load(std::memory_order_relaxed);
        for (int step = 0; step < width; ++step) {
            const int64_t done = lanes_[step == 0 ? home : (home + step) % width].drain(job_, step == 0, mode);
            if (done != 0) finished_.fetch_add(done, std::memory_order_release);
        }
    }

    static void* serve(void* home);

    // If the system refuses a thread, the others take its lane's tasks.
    void start_worker(int home) {
        // Signals are for Python's threads. A fault is the thread's own, and if blocked it would skip `faulthandler`.
        sigset_t blocked, before;
        sigfillset(&blocked);
        for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
        pthread_sigmask(SIG_SETMASK, &blocked, &before);
        pthread_t thread;
        if (pthread_create(&thread, nullptr, serve, reinterpret_cast<void*>(intptr_t{home})) == 0) {
            lanes_[home].placement.follow(thread);
            lanes_[home].placement.avoid_this_core();
        }
        pthread_sigmask(SIG_SETMASK, &before, nullptr);
    }

    alignas(128) std::atomic<bool> busy_{false};
    int started_ = 1;
    uint64_t awaited_ = 0;
    alignas(128) std::atomic<uint64_t> finished_{0};  // all the tasks that workers have ever run
    alignas(128) std::atomic<int> width_{0};
    Job job_;
    Lane lanes_[kMaxThreads];
};

// The pool is never destroyed, since its threads may outlive every destructor.
alignas(Pool) char pool_memory[sizeof(Pool)];
Pool& pool() { return *reinterpret_cast<Pool*>(pool_memory); }
void reset_pool() { new (pool_memory) Pool; }

void* Pool::serve(void* home) {
    const int index = static_cast<int>(reinterpret_cast<intptr_t>(home));
    for (uint64_t mode = float_mode();;) {
        pool().lanes_[index].await_work();
        pool().assist(index, mode);
    }
}

struct Scratch {
    void* memory = nullptr;
    size_t size = 0;
    ~Scratch() { std::free(memory); }
};

}  // namespace

int count() { return is_one_of_several ? 1 : pool_size; }

bool has_company() { return count() > 1 && sharing != kNoJobs; }

Expected::Expected(double nanoseconds) : before_(sharing) {
    constexpr double kLongJob = 12000;
    if (sharing == kLongJobs && nanoseconds < kLongJob) sharing = kNoJobs;
}

Expected::~Expected() { sharing = before_; }

void run(int64_t tasks, Task task, const void* body, size_t body_bytes) {
    if (has_company() && tasks > 1 && tasks <= INT32_MAX && pool().try_run(tasks, task, body, body_bytes)) return;
    for (int64_t index = 0; index < tasks; ++index) task(body, index);
}

void* scratch(Owner owner, size_t bytes) {
    thread_local Scratch blocks[2];
    Scratch& block = blocks[static_cast<int>(owner)];
    if (block.memory == nullptr || bytes > block.size) {
        std::free(block.memory);
        block.size = round_up(bytes + 1, 4096);
        block.memory = std::aligned_alloc(4096, block.size);
    }
    return block.memory;
}

}  // namespace threads

// Called before any kernel. Returns the size of the pool, which only the first call sets: a module may be reloaded.
OPRUNTIME_EXPORT int configure_threads(int count) {
    static const int size = [count] {
        threads::reset_pool();
        pthread_atfork(nullptr, nullptr, threads::reset_pool);  // a child has none of the parent's threads
        return threads::pool_size = std::clamp(count, 1, threads::kMaxThreads);
    }();
    return size;
}

// The words are a kernel that cannot fault, the number of its launches, how many words each has, and those words.
OPRUNTIME_KERNEL(run_side_by_side) {
    return threads::run_tasks(words[1], [words](int64_t task) {
        Status unused;
        threads::is_one_of_several = true;
        const int outcome = reinterpret_cast<Kernel>(words[0])(words + 3 + task * words[2], &unused);
        threads::is_one_of_several = false;
        return outcome == kDone;
    });
}

OPRUNTIME_EXPORT void set_sharing(int sharing) { threads::sharing = threads::Sharing(sharing); }
