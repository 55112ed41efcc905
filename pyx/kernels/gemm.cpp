// Batched matrix products: turns the words into problems, and shares those out among threads.
#include <atomic>
#include <utility>

#include "gemm_serial.h"
#include "gemm_small.h"

namespace gemm {
namespace {

constexpr double kCyclesPerNanosecond = 3;

// The words that backends/cpu/matmul.py gives. Strides count elements.
struct Arguments {
    struct Operand {
        int64_t address, row_stride, column_stride;
    };
    struct BatchAxis {
        int64_t size, a, b, c, addend;
    };

    int64_t rows, columns, depth, relu, packed_b;
    Operand a, b, c, addend;
    int64_t batch_rank;

    const BatchAxis* batch_axes() const { return reinterpret_cast<const BatchAxis*>(this + 1); }
};

template <class T>
Matrix<T> matrix(Arguments::Operand operand) {
    return {pointer<T>(operand.address), operand.row_stride, operand.column_stride};
}

template <class T>
OPRUNTIME_INLINE Problem<T> first_problem(const Arguments& arguments) {
    return {arguments.rows,
            arguments.columns,
            arguments.depth,
            matrix<const T>(arguments.a),
            matrix<const T>(arguments.b),
            {matrix<T>(arguments.c), matrix<const T>(arguments.addend), arguments.relu != 0},
            {pointer<const T>(arguments.packed_b), round_up(arguments.columns, kPanel<T>), 0}};
}

// Roughly how many cycles one thread needs.
template <class T>
OPRUNTIME_INLINE double cycles(const Problem<T>& problem) {
    constexpr int64_t lanes = simd::kLanes<T>;
    const double rows = problem.rows, depth = problem.depth, vectors = ceil_div(problem.columns, lanes);
    if (suits_narrow_rows(problem)) return rows * (0.5 * depth + 1);
    if (suits_dot_products(problem)) {
        const double per_copy = problem.a.column_stride != 1 ? 1 : 0;
        return rows * (round_up(problem.columns, kDotColumns) * (depth / lanes * (rows == 1 ? 1 : 0.6) + 4) +
                       depth * per_copy);
    }
    const double per_multiply = vectors == 1 ? 0.6 : 0.5;  // a narrow tile waits for its loads
    const bool b_has_rows = problem.packed.data || problem.b.column_stride == 1;
    const bool b_transposes = problem.b.row_stride == 1 && problem.columns >= lanes && depth >= simd::kGroup<T>;
    const double per_read = b_has_rows ? 1.5 : b_transposes ? 3 : lanes;
    const double per_turned_write = std::max(6.0, 12 * lanes / rows);  // each column is finished by itself
    const double per_write = problem.out.c.column_stride != 1 ? per_turned_write : problem.columns % lanes != 0 ? 2 : 1;
    // Each line of a large transposed a comes from far away, and no prefetcher foresees it.
    const bool a_is_scattered = problem.a.column_stride != 1 && rows * depth * sizeof(T) > kLevel2Bytes;
    const double scattered_reads =
        a_is_scattered && problem.columns <= kMostStreamedRows ? rows * depth * sizeof(T) / 8 : 0;
    return scattered_reads +
           vectors * (rows * depth * per_multiply + depth * per_read + rows * (1 + depth / kBlockDepth) * per_write);
}

// Equal problems at regular strides.
template <class T>
class Batch {
public:
    explicit Batch(const Arguments& arguments)
        : first(first_problem<T>(arguments)), axes_(arguments.batch_axes()), rank_(arguments.batch_rank) {
        for (; rank_ > 0 && continues_rows(axes_[rank_ - 1]); --rank_) first.rows *= axes_[rank_ - 1].size;
        for (int64_t axis = 0; axis < rank_; ++axis) count *= axes_[axis].size;
        const bool is_best_as_it_is = is_small(first) || (suits_narrow_rows(first) && first.a.column_stride == 1);
        is_transposed_ = !first.packed.data && !is_best_as_it_is && cycles(first.transposed()) < 0.9 * cycles(first);
        if (is_transposed_) first = first.transposed();
    }

    OPRUNTIME_INLINE Problem<T> operator[](int64_t index) const {
        Problem<T> problem = first;
        for (int64_t axis = rank_ - 1; axis >= 0; --axis) {
            const Arguments::BatchAxis& along = axes_[axis];
            const int64_t place = axis == 0 ? index : index % along.size;
            if (axis != 0) index /= along.size;
            problem.a.data += place * (is_transposed_ ? along.b : along.a);
            problem.b.data += place * (is_transposed_ ? along.a : along.b);
            problem.out.c.data += place * along.c;
            problem.out.addend.data += place * along.addend;
        }
        return problem;
    }

    // Calls visit(a problem, a count, the steps) for each run of evenly spaced problems among these.
    template <class Visit>
    void for_each_run(Range some, const Visit& visit) const {
        const Arguments::BatchAxis last = rank_ == 0 ? Arguments::BatchAxis{1} : axes_[rank_ - 1];
        const Steps steps{is_transposed_ ? last.b : last.a, is_transposed_ ? last.a : last.b, last.c, last.addend};
        for (int64_t index = some.begin, length; index < some.end; index += length) {
            length = std::min(some.end - index, last.size - index % last.size);
            visit((*this)[index], length, steps);
        }
    }

    Problem<T> first;
    int64_t count = 1;

private:
    bool continues_rows(const Arguments::BatchAxis& axis) const {
        return axis.b == 0 && axis.a == first.rows * first.a.row_stride &&
               axis.c == first.rows * first.out.c.row_stride && axis.addend == first.rows * first.out.addend.row_stride;
    }

    const Arguments::BatchAxis* axes_;
    int64_t rank_;
    bool is_transposed_;
};

// Calls body(task, scratch) for each task. A thread's scratch keeps its packed block from one task to the next.
template <class T, class Body>
OPRUNTIME_INLINE int run_tasks(int64_t tasks, const Body& body) {
    static std::atomic<uint64_t> launches{0};
    const uint64_t launch = tasks == 1 ? 0 : launches.fetch_add(1, std::memory_order_relaxed) + 1;
    std::atomic<Outcome> outcome{kDone};
    threads::parallel_for(tasks, [body, launch, &outcome](int64_t task) {
        thread_local uint64_t last_launch = 0;
        auto* scratch = static_cast<Scratch<T>*>(threads::scratch(threads::Owner::kTask, sizeof(Scratch<T>)));
        if (scratch == nullptr) return outcome.store(kOutOfMemory);
        if (launch == 0 || std::exchange(last_launch, launch) != launch) scratch->in_panels = {};
        body(task, *scratch);
    });
    return outcome;
}

// How one problem is cut among threads.
struct Grid {
    int64_t rows, columns, depth;

    int64_t cells() const { return rows * columns * depth; }
};

// The cells of one column follow one another, as they share a block of b.
template <class T>
Problem<T> cell(const Problem<T>& problem, Grid grid, int64_t index, int64_t row_grain) {
    return problem.part(threads::share(problem.rows, index % grid.rows, grid.rows, row_grain),
                        threads::share(problem.columns, index / grid.rows, grid.columns, kPanel<T>),
                        {0, problem.depth});
}

// Cuts a thread's share into up to `pieces` tasks, where that adds no packing.
template <class T>
Grid choose_pieces(const Problem<T>& share, int64_t pieces) {
    constexpr int64_t kLeastRows = kBandRows + 2 * kTileRows, kLeastColumns = 128;
    if (pieces == 1 || suits_dot_products(share) || suits_streams(share)) return {1, 1, 1};
    const Blocking blocking = choose_blocking(share);
    const bool keeps_its_block = share.depth <= blocking.depth || share.packed.data;
    const int64_t width = keeps_its_block || blocking.packs_a ? blocking.columns : kLeastColumns;
    const int64_t columns = std::min(pieces, ceil_div(share.columns, width));
    return {keeps_its_block ? std::clamp<int64_t>(share.rows / kLeastRows, 1, pieces / columns) : 1, columns, 1};
}

// Picks the cut with the least for a thread to compute and to fetch. The kernels before this one cut arrays
// by their rows in memory, so the same cut finds a in the right core's cache. For a weight's gradient,
// where a is transposed, that is the cut by depth, and it holds for b too.
template <class T>
Grid choose_grid(const Problem<T>& problem, int64_t threads, bool may_cut_depth) {
    constexpr double kFetch = 0.25 * simd::kLanes<T>;  // an element costs as much as this many multiply-adds
    constexpr double kFromAnotherCore = 3;             // and this many times more
    const bool lies_by_depth = problem.a.column_stride != 1 && problem.b.column_stride == 1;
    const auto is_cached = [&](int64_t length) { return problem.depth * length * int64_t{sizeof(T)} <= kLevel2Bytes; };
    // Every core can keep a small b, and then nothing at all moves between them.
    if (!lies_by_depth && !problem.packed.data && is_cached(problem.columns) && problem.rows >= 4 * threads) {
        return {threads, 1, 1};
    }
    Grid best{};
    double least = 0;
    const auto consider = [&](Grid grid) {
        const double rows = ceil_div(problem.rows, grid.rows), depth = ceil_div(problem.depth, grid.depth);
        const double columns = std::min(problem.columns, round_up(ceil_div(problem.columns, grid.columns), kPanel<T>));
        const double a_weight = !lies_by_depth && is_cached(problem.rows) && grid.columns > 1 ? kFromAnotherCore : 1;
        const double weight = lies_by_depth && grid.depth == 1 ? kFromAnotherCore : 1;
        const double operands = weight * depth * (a_weight * rows + columns);
        const double partial_sums = 2 * rows * columns * (grid.depth - 1);
        const double cost = rows * columns * depth + kFetch * (operands + partial_sums);
        if (best.rows == 0 || cost < least) best = grid, least = cost;
    };
    for (int64_t across = 1; across <= threads; ++across) consider({threads / across, across, 1});
    if (may_cut_depth && problem.depth >= 64 * threads) consider({1, 1, threads});
    return best;
}

// For a small c from a long sum: each thread sums a part of the depth, and then adds up the parts for some rows.
template <class T>
int multiply_by_depth(const Problem<T>& problem, int64_t parts) {
    constexpr int64_t kBytesWorthAThread = 2048;
    const int64_t stride = round_up(problem.columns, simd::kLanes<T>), each = round_up(problem.rows * stride, 32);
    T* sums = static_cast<T*>(threads::scratch(threads::Owner::kKernel, parts * each * sizeof(T)));
    if (sums == nullptr) return kOutOfMemory;
    const int outcome = run_tasks<T>(parts, [=](int64_t index, Scratch<T>& scratch) {
        const Range depth = threads::share(problem.depth, index, parts, 8);
        Problem<T> part = problem.part({0, problem.rows}, {0, problem.columns}, depth);
        part.out = {{sums + index * each, stride, 1}, {}, false, problem.out.diagonal};
        multiply_serially(part, scratch);
    });
    if (outcome != kDone) return outcome;
    const int64_t adders = std::clamp<int64_t>(each * sizeof(T) / kBytesWorthAThread, 1, parts);
    threads::parallel_for(adders, [=](int64_t task) {
        const Range rows = threads::share(problem.rows, task, adders);
        const Output<T> out = problem.out.from(rows.begin, 0);
        for (int64_t index = 0; index < parts; ++index) {
            finish(sums + index * each + rows.begin * stride, stride, rows.end - rows.begin, problem.columns,
                   out.term(index == 0, index == parts - 1));
        }
    });
    return kDone;
}

template <class T>
int multiply_by_cells(const Batch<T>& batch, Grid shares, Grid pieces) {
    const int64_t tasks = batch.count * shares.cells() * pieces.cells();
    return run_tasks<T>(tasks, [=](int64_t task, Scratch<T>& scratch) {
        const int64_t index = task / pieces.cells();
        const Problem<T> share = cell(batch[index / shares.cells()], shares, index % shares.cells(), 1);
        const Problem<T> piece = cell(share, pieces, task % pieces.cells(), kTileRows);
        if (piece.rows != 0 && piece.columns != 0) multiply_serially(piece, scratch);
    });
}

// Whether it is x.T @ x or x @ x.T, and large enough for half of it to be worth saving.
template <class T>
bool is_symmetric(const Problem<T>& problem) {
    const auto& [rows, columns, depth, a, b, out, packed] = problem;
    return a.data == b.data && a.row_stride == b.column_stride && a.column_stride == b.row_stride && rows == columns &&
           !out.addend.data && !packed.data && rows > 2 * simd::kLanes<T> && depth >= 8 * simd::kLanes<T>;
}

// Computes the upper triangle, and copies it to the lower.
template <class T>
int multiply_symmetric(Problem<T> problem, int64_t threads) {
    const int64_t size = problem.rows;
    problem.out.diagonal = 0;
    const bool sums_fit = size * size * int64_t{sizeof(T)} * threads <= 2 * kLevel3Bytes;
    const bool cuts_depth = threads > 1 && sums_fit && problem.depth >= std::max<int64_t>(64, size) * threads;
    // A task is some columns. They grow longer to the right, so they are made narrower.
    const auto start = [=](int64_t task) {
        return task == threads
                   ? size
                   : std::llround(size * std::sqrt(double(task) / threads) / simd::kLanes<T> - 0.25) * simd::kLanes<T>;
    };
    const int outcome =
        cuts_depth
            ? multiply_by_depth(problem, threads)
            : run_tasks<T>(threads, [=](int64_t task, Scratch<T>& scratch) {
                  const Range columns{std::min<int64_t>(size, start(task)), std::min<int64_t>(size, start(task + 1))};
                  if (columns.begin < columns.end)
                      multiply_serially(problem.part({0, columns.end}, columns, {0, problem.depth}), scratch);
              });
    const Matrix<T> c = problem.out.c;
    const int64_t tasks = threads::worthwhile(0.2 * size * size);
    threads::parallel_for(tasks, [=](int64_t task) {
        constexpr int64_t kSide = 16;
        for (int64_t first = task * kSide; first < size; first += tasks * kSide) {
            const int64_t last = std::min(size, first + kSide);
            copy_matrix<T>({c.at(first, last), c.row_stride, c.column_stride}, c.from(last, first).transposed(),
                           last - first, size - last);
            for (int64_t row = first; row < last; ++row) {
                for (int64_t column = first; column < row; ++column) *c.at(row, column) = *c.at(column, row);
            }
        }
    });
    return outcome;
}

template <class T>
__attribute__((noinline)) int multiply_batch(const Arguments& arguments) {
    const Batch<T> batch(arguments);
    const Problem<T>& first = batch.first;
    if (batch.count == 0 || first.rows == 0 || first.columns == 0) return kDone;
    const double nanoseconds = batch.count * cycles(first) / kCyclesPerNanosecond;
    const int64_t threads = threads::worthwhile(nanoseconds);
    const threads::Expected duration(nanoseconds);
    if (batch.count == 1 && is_symmetric(first)) return multiply_symmetric(first, threads);
    const int64_t pieces = threads == 1 ? 1 : threads::pieces(nanoseconds / threads);
    if (batch.count % threads == 0 || batch.count >= 4 * threads) {
        const int64_t tasks = std::min(batch.count, threads * pieces);
        return run_tasks<T>(tasks, [batch, tasks](int64_t task, Scratch<T>& scratch) {
            const Range some = threads::share(batch.count, task, tasks);
            if (is_small(batch.first))
                return batch.for_each_run(some, [](const auto&... run) { multiply_small(run...); });
            for (int64_t index = some.begin; index < some.end; ++index) multiply_serially(batch[index], scratch);
        });
    }
    const Grid shares = choose_grid(first, threads, batch.count == 1 && !first.packed.data);
    if (shares.depth > 1) return multiply_by_depth(first, shares.depth);
    return multiply_by_cells(batch, shares, choose_pieces(cell(first, shares, 0, 1), pieces));
}

template <class T>
int multiply(const Arguments& arguments) {
    const Problem<T> problem = first_problem<T>(arguments);
    if (arguments.batch_rank != 0 || !is_small(problem)) return multiply_batch<T>(arguments);
    multiply_small(problem, 1, {});
    return kDone;
}

template <class T>
int pack(const int64_t* words) {
    pack_whole(matrix<const T>({words[0], words[1], words[2]}), words[3], words[4], pointer<T>(words[5]));
    return kDone;
}

}  // namespace
}  // namespace gemm

OPRUNTIME_KERNEL(matmul_float32) { return gemm::multiply<float>(*reinterpret_cast<const gemm::Arguments*>(words)); }
OPRUNTIME_KERNEL(matmul_float64) { return gemm::multiply<double>(*reinterpret_cast<const gemm::Arguments*>(words)); }

// The words are b's address, its two strides, its depth and columns, and where its panels go.
OPRUNTIME_KERNEL(pack_float32) { return gemm::pack<float>(words); }
OPRUNTIME_KERNEL(pack_float64) { return gemm::pack<double>(words); }

OPRUNTIME_EXPORT int gemm_panel_bytes() { return gemm::kTileVectors * simd::kVectorBytes; }
