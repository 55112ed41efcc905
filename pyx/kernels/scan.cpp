// Kernels that combine elements strictly in order: running totals along rows, and products.
#include "elements.h"
#include "threads.h"

namespace {

struct Scan {
    elements::Type type;
    int64_t x, out, rows, length;
    elements::Combiner how;
};

template <class T, elements::Combiner How>
void scan_rows(const Scan& scan, threads::Range rows) {
    const int64_t length = scan.length;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
        const T* x = pointer<const T>(scan.x) + row * length;
        T* out = pointer<T>(scan.out) + row * length;
        T running = out[0] = x[0];
        for (int64_t item = 1; item < length; ++item) out[item] = running = elements::combine<How>(running, x[item]);
    }
}

// Along the middle axis of a row-major array. See Note [Order of products] in primitives/reductions.py.
struct Product {
    elements::Type type;
    int64_t x, out, outer, length, inner;
};

template <class T>
void multiply_columns(const T* x, T* out, int64_t length, int64_t stride, int64_t columns) {
    int64_t column = 0;
    if constexpr (std::is_floating_point_v<T>) {
        constexpr int64_t lanes = simd::kLanes<T>;
        column = columns / lanes * lanes;
        std::copy_n(x, column, out);
        for (int64_t item = 1; column && item < length; ++item) {
            for (int64_t at = 0; at < column; at += lanes) {
                simd::store(out + at, simd::load(out + at) * simd::load(x + item * stride + at));
            }
        }
    }
    for (; column < columns; ++column) {
        T running = x[column];
        for (int64_t item = 1; item < length; ++item) {
            running = elements::combine<elements::Combiner::kMultiply>(running, x[item * stride + column]);
        }
        out[column] = running;
    }
}

template <class T>
void multiply_in_order(const Product& product) {
    const int64_t count = product.outer * product.inner;
    if (product.length == 0) return void(std::fill_n(pointer<T>(product.out), count, T{1}));
    const int64_t tasks = std::min<int64_t>(count, threads::worthwhile(0.5 * count * product.length));
    threads::parallel_for(tasks, [=](int64_t task) {
        const auto [begin, end] = threads::share(count, task, tasks);
        int64_t row = begin / product.inner, column = begin % product.inner;
        for (int64_t at = begin; at < end; ++row, column = 0) {
            const int64_t columns = std::min(product.inner - column, end - at);
            const T* x = pointer<const T>(product.x) + row * product.length * product.inner + column;
            multiply_columns(x, pointer<T>(product.out) + at, product.length, product.inner, columns);
            at += columns;
        }
    });
}

}  // namespace

OPRUNTIME_KERNEL(ordered_product) {
    const Product& product = *reinterpret_cast<const Product*>(words);
    return elements::visit(product.type, [&](auto value) {
        multiply_in_order<decltype(value)>(product);
        return kDone;
    });
}

OPRUNTIME_KERNEL(scan) {
    const Scan& scan = *reinterpret_cast<const Scan*>(words);
    if (scan.length == 0) return kDone;
    void (*run)(const Scan&, threads::Range) = nullptr;
    elements::visit(scan.type, scan.how, [&](auto value, auto how) {
        run = scan_rows<decltype(value), decltype(how)::value>;
        return kDone;
    });
    const int64_t tasks = std::min<int64_t>(scan.rows, threads::worthwhile(0.8 * scan.rows * scan.length));
    threads::parallel_for(tasks, [&](int64_t task) { run(scan, threads::share(scan.rows, task, tasks)); });
    return kDone;
}
