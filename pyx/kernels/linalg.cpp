// Calls the inner loop of one of numpy.linalg's generalised ufuncs. As in NumPy, it computes in double precision.
#include <cfenv>

#include "abi.h"

namespace {

// A stack of matrices, vectors or numbers. Strides count elements.
struct Operand {
    int64_t address, is_single, rank, rows, columns, stack_stride, row_stride, column_stride;

    // Calls `visit` with each element of one item, and its twin in the row-major `dense`.
    template <class Visit>
    void pair_with(int64_t item, double* dense, Visit visit) const {
        for (int64_t row = 0; row < rows; ++row) {
            for (int64_t column = 0; column < columns; ++column, ++dense) {
                const int64_t at = item * stack_stride + row * row_stride + column * column_stride;
                is_single ? visit(pointer<float>(address)[at], *dense) : visit(pointer<double>(address)[at], *dense);
            }
        }
    }
};

constexpr int kMostOperands = 3;

struct Call {
    int64_t function, extra, fault_code, items, input_count, operand_count, workspace;
    Operand operands[kMostOperands];
};

using InnerLoop = void (*)(char** data, const intptr_t* sizes, const intptr_t* strides, void* extra);

}  // namespace

OPRUNTIME_KERNEL(call_linalg) {
    const Call& call = *reinterpret_cast<const Call*>(words);
    const Operand* operands = call.operands;
    const intptr_t sizes[] = {1, operands[0].rows, operands[1].columns};
    intptr_t strides[3 * kMostOperands] = {}, *stride = strides + call.operand_count;
    double *dense[kMostOperands], *unused = pointer<double>(call.workspace);
    for (int64_t at = 0; at < call.operand_count; ++at) {
        dense[at] = unused;
        unused += operands[at].rows * operands[at].columns;
        if (operands[at].rank == 2) *stride++ = operands[at].columns * sizeof(double);
        if (operands[at].rank >= 1) *stride++ = sizeof(double);
    }
    for (int64_t item = 0; item < call.items; ++item) {
        char* data[kMostOperands];  // the loop moves these on
        for (int64_t at = 0; at < call.operand_count; ++at) data[at] = reinterpret_cast<char*>(dense[at]);
        for (int64_t at = 0; at < call.input_count; ++at) {
            operands[at].pair_with(item, dense[at], [](auto element, double& twin) { twin = element; });
        }
        if (std::fetestexcept(FE_INVALID)) std::feclearexcept(FE_INVALID);
        reinterpret_cast<InnerLoop>(call.function)(data, sizes, strides, pointer<void>(call.extra));
        if (call.fault_code && std::fetestexcept(FE_INVALID)) {  // which is how the loop reports a failure
            *status = {call.fault_code, 0, 0};
            return kFault;
        }
        for (int64_t at = call.input_count; at < call.operand_count; ++at) {
            operands[at].pair_with(item, dense[at], [](auto& element, double twin) { element = twin; });
        }
    }
    return kDone;
}
