// Kernels that call NumPy's own routines by pointer, and so give its results. Threads share the rows or the elements.
#include <numeric>

#include "simd.h"
#include "threads.h"

namespace {

using threads::Range;

// Of a row-major array. The routines for numbers ignore their last argument, and are negative when memory runs out.
struct Rows {
    int64_t routine, itemsize, x, out, rows, length;

    char* row(int64_t array, int64_t index) const { return pointer<char>(array) + index * length * itemsize; }
};

using Sort = int (*)(void* items, intptr_t count, void*);
using Argsort = int (*)(void* items, intptr_t* order, intptr_t count, void*);
using FindExtreme = int (*)(void* items, intptr_t count, intptr_t* position, void*);
using InnerLoop = void (*)(char** data, const intptr_t* count, const intptr_t* strides, void* extra);

template <class Body>
int for_each_row(const Rows& job, double nanoseconds_per_element, const Body& body) {
    const double nanoseconds = nanoseconds_per_element * job.rows * job.length;
    const int64_t tasks = std::min<int64_t>(job.rows, threads::worthwhile(nanoseconds));
    return threads::run_tasks(tasks, [&](int64_t task) {
        simd::leave_wide_code();
        const Range rows = threads::share(job.rows, task, tasks);
        for (int64_t row = rows.begin; row < rows.end; ++row) {
            if (body(row) < 0) return false;
        }
        return true;
    });
}

// A ufunc of one or two arguments and two results. Each operand is contiguous, or has the stride 0.
struct Ufunc {
    struct Operand {
        int64_t data, stride;
    };
    static constexpr int kMostOperands = 4;

    int64_t routine, extra, count, operand_count;
    Operand operands[kMostOperands];
};

// Strides count bytes. The axes of the stack follow.
struct Matmul {
    struct Axis {
        int64_t size, strides[3];
    };

    int64_t routine, extra, operands[3], sizes[3], strides[6], stack_rank;

    void run(int64_t axis, const int64_t (&starts)[3]) const {
        const Axis along = axis < stack_rank ? reinterpret_cast<const Axis*>(this + 1)[axis] : Axis{1, {}};
        if (axis + 1 < stack_rank) {
            for (int64_t at = 0; at < along.size; ++at) {
                const auto start = [&](int index) { return starts[index] + at * along.strides[index]; };
                run(axis + 1, {start(0), start(1), start(2)});
            }
            return;
        }
        char* data[] = {pointer<char>(starts[0]), pointer<char>(starts[1]), pointer<char>(starts[2])};
        const intptr_t counts[] = {along.size, sizes[0], sizes[1], sizes[2]};
        intptr_t steps[9];
        std::copy_n(strides, 6, std::copy_n(along.strides, 3, steps));
        reinterpret_cast<InnerLoop>(routine)(data, counts, steps, pointer<void>(extra));
    }
};

}  // namespace

OPRUNTIME_KERNEL(numpy_matmul) {
    const Matmul& job = *reinterpret_cast<const Matmul*>(words);
    simd::leave_wide_code();
    job.run(0, job.operands);
    return kDone;
}

OPRUNTIME_KERNEL(numpy_sort) {
    const Rows& job = *reinterpret_cast<const Rows*>(words);
    return for_each_row(job, 2, [&](int64_t row) {
        std::memcpy(job.row(job.out, row), job.row(job.x, row), job.length * job.itemsize);
        return reinterpret_cast<Sort>(job.routine)(job.row(job.out, row), job.length, nullptr);
    });
}

OPRUNTIME_KERNEL(numpy_argsort) {
    const Rows& job = *reinterpret_cast<const Rows*>(words);
    return for_each_row(job, 6, [&](int64_t row) {
        intptr_t* order = pointer<intptr_t>(job.out) + row * job.length;
        std::iota(order, order + job.length, 0);
        return reinterpret_cast<Argsort>(job.routine)(job.row(job.x, row), order, job.length, nullptr);
    });
}

OPRUNTIME_KERNEL(numpy_find_extreme) {
    const Rows& job = *reinterpret_cast<const Rows*>(words);
    return for_each_row(job, 0.02 * job.itemsize, [&](int64_t row) {
        intptr_t* position = pointer<intptr_t>(job.out) + row;
        *position = 0;
        if (job.length == 0) return 0;  // a check has failed, or is about to
        return reinterpret_cast<FindExtreme>(job.routine)(job.row(job.x, row), job.length, position, nullptr);
    });
}

OPRUNTIME_KERNEL(numpy_ufunc) {
    const Ufunc& job = *reinterpret_cast<const Ufunc*>(words);
    const int64_t tasks = threads::worthwhile(0.5 * job.count);
    threads::parallel_for(tasks, [&](int64_t task) {
        const Range part = threads::share(job.count, task, tasks, 64);
        const intptr_t count = part.end - part.begin;
        char* data[Ufunc::kMostOperands];
        intptr_t strides[Ufunc::kMostOperands];
        for (int64_t index = 0; index < job.operand_count; ++index) {
            strides[index] = job.operands[index].stride;
            data[index] = pointer<char>(job.operands[index].data + part.begin * strides[index]);
        }
        simd::leave_wide_code();
        reinterpret_cast<InnerLoop>(job.routine)(data, &count, strides, pointer<void>(job.extra));
    });
    return kDone;
}
