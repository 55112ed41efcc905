// The steps that run a chain over a tile: as links (see Note [Chains]), or as machine code (see Note [Emitting]).
#include "loop_chain.h"

#include <algorithm>

namespace loop {
namespace {

// A view that a chain reads or writes. Its item size is 0 if it is a scalar operand.
struct ChainOperand {
    int64_t view, itemsize;
};

struct Chain {
    const Link* links;
    List<ChainOperand> operands;
    List<int64_t> outputs;  // the views that it writes, other than slots and booleans
};

struct EmittedChain {
    int64_t entry;       // within the loop's code
    int64_t run_length;  // in elements if it folds, and else 0
    List<ChainOperand> operands;
};

bool is_one_line(List<ChainOperand> operands, const Frame& frame, Extent extent) {
    for (const ChainOperand& operand : operands) {
        if (frame.views[operand.view].outer != extent.inner * operand.itemsize) return false;
    }
    return true;
}

template <int Vectors>
OPRUNTIME_INLINE void prepare_outputs(const Chain& chain, const Frame& frame, int64_t line, int64_t at) {
    constexpr int64_t kBytesAhead = 1024;
    if (!frame.has_company) return;
    for (const int64_t view : chain.outputs) {
        simd::prepare_to_write<Vectors * simd::kVectorBytes>(
            displaced(frame.views[view].line<char>(line), at + kBytesAhead));
    }
}

template <class T>
void run_chain(const Step& step, Frame& frame, Extent extent) {
    constexpr int64_t vector = simd::kVectorBytes;
    const Chain& chain = *pointer<const Chain>(step.details[0]);
    if (extent.outer > 1 && is_one_line(chain.operands, frame, extent)) extent = {1, extent.outer * extent.inner};
    const Link* links = chain.links;
    char* views = reinterpret_cast<char*>(frame.views);
    const int64_t end = extent.inner * sizeof(T);
    for (int64_t line = 0; line < extent.outer; ++line) {
        int64_t at = 0;
        for (; end - at > 4 * vector; at += 8 * vector) {
            prepare_outputs<8>(chain, frame, line, at);
            LinksOf<T, 8>::start(links, {views, line, at, std::min(at + 4 * vector, end - 4 * vector)});
        }
        if (end - at > 2 * vector) {
            prepare_outputs<4>(chain, frame, line, at);
            LinksOf<T, 4>::start(links, {views, line, at, end - 2 * vector});
        } else if (end - at >= vector) {
            LinksOf<T, 2>::start(links, {views, line, at, end - vector});
        } else if (end > at) {
            LinksOf<T, 1>::start(links, {views, line, at, (end - at) / int64_t{sizeof(T)}});
        }
    }
}

}  // namespace

// The first detail is the chain.
OPRUNTIME_ROUTINE(chain_float32) { run_chain<float>(step, frame, extent); }
OPRUNTIME_ROUTINE(chain_float64) { run_chain<double>(step, frame, extent); }

OPRUNTIME_ROUTINE(emitted_chain) {
    using Code = void (*)(View* views, int64_t lines, int64_t count, int64_t first, int64_t has_company);
    const EmittedChain& chain = *pointer<const EmittedChain>(step.details[0]);
    const auto code = reinterpret_cast<Code>(reinterpret_cast<uintptr_t>(frame.code) + chain.entry);
    if (chain.run_length == 0) {
        if (extent.outer > 1 && is_one_line(chain.operands, frame, extent)) extent = {1, extent.outer * extent.inner};
        return code(frame.views, extent.outer, extent.inner, 0, frame.has_company);
    }
    // The totals of a line's last run may reach into the next line or the slot's padding, so those runs go first.
    for (int64_t first = (extent.inner - 1) & -chain.run_length; first >= 0; first -= chain.run_length) {
        code(frame.views, extent.outer, std::min(chain.run_length, extent.inner - first), first, frame.has_company);
    }
}

}  // namespace loop
