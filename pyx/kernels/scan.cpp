// Running sums, products, maxima and minima along rows.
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

}  // namespace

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
