// cuBLAS's real matrix products, by the definition. Its other functions answer that they are not supported.
#include <algorithm>
#include <cstring>

#include "memory.h"
#include "numbers.h"
#include "streams.h"

namespace {

enum Status { BLAS_SUCCESS = 0, BLAS_INVALID_VALUE = 7, BLAS_EXECUTION_FAILED = 13, BLAS_NOT_SUPPORTED = 15 };
enum DataType { SINGLE = 0, DOUBLE = 1, HALF = 2, BRAIN = 14 };
constexpr int COMPUTE_TF32 = 77;

const std::map<int, Type> TYPES = {
    {SINGLE, {FLOAT, 32}}, {DOUBLE, {FLOAT, 64}}, {HALF, {FLOAT, 16}}, {BRAIN, {BFLOAT, 16}}};

struct Handle {
  Stream* stream = nullptr;
  int pointer_mode = 0, math_mode = 0;
};

// A batch of column-major matrices.
struct Matrices {
  u64 address;
  Type type;
  bool transposed;
  int64_t leading, stride;

  char* at(int64_t batch, int64_t row, int64_t column) const {
    if (transposed) std::swap(row, column);
    return anywhere(address + (batch * stride + column * leading + row) * (type.bits / 8), type.bits / 8);
  }

  double get(int64_t batch, int64_t row, int64_t column, u64 kept_bits = ~0ull) const {
    u64 bits = 0;
    std::memcpy(&bits, at(batch, row, column), type.bits / 8);
    return to_real(bits & kept_bits, type);
  }

  void set(int64_t batch, int64_t row, int64_t column, double value) const {
    const u64 bits = from_real(value, type);
    std::memcpy(at(batch, row, column), &bits, type.bits / 8);
  }
};

void multiply(int batches, int m, int n, int k, double alpha, Matrices a, Matrices b, double beta, Matrices c,
              u64 kept_bits) {
  std::vector<double> rows(size_t(m) * k), column(k);
  for (int batch = 0; batch < batches; ++batch) {
    for (size_t at = 0; at < rows.size(); ++at) rows[at] = a.get(batch, at / k, at % k, kept_bits);
    for (int j = 0; j < n; ++j) {
      for (int inner = 0; inner < k; ++inner) column[inner] = b.get(batch, inner, j, kept_bits);
      for (int i = 0; i < m; ++i) {
        double total = 0;
        for (int inner = 0; inner < k; ++inner) total += rows[size_t(i) * k + inner] * column[inner];
        c.set(batch, i, j, alpha * total + (beta ? beta * c.get(batch, i, j) : 0));
      }
    }
  }
}

}  // namespace

extern "C" {

int not_supported() { return BLAS_NOT_SUPPORTED; }

int cublasCreate_v2(Handle** handle) { return *handle = new Handle, BLAS_SUCCESS; }
int cublasDestroy_v2(Handle* handle) { return delete handle, BLAS_SUCCESS; }
int cublasGetVersion_v2(Handle*, int* version) { return *version = 130000, BLAS_SUCCESS; }
int cublasSetStream_v2(Handle* handle, Stream* stream) { return handle->stream = stream, BLAS_SUCCESS; }
int cublasSetWorkspace_v2(Handle*, u64 address, size_t) { return address % 256 ? BLAS_INVALID_VALUE : BLAS_SUCCESS; }
int cublasSetMathMode(Handle* handle, int mode) { return handle->math_mode = mode, BLAS_SUCCESS; }
int cublasGetMathMode(Handle* handle, int* mode) { return *mode = handle->math_mode, BLAS_SUCCESS; }
int cublasSetPointerMode_v2(Handle* handle, int mode) { return handle->pointer_mode = mode, BLAS_SUCCESS; }
int cublasGetPointerMode_v2(Handle* handle, int* mode) { return *mode = handle->pointer_mode, BLAS_SUCCESS; }

int cublasGemmStridedBatchedEx(Handle* handle, int transposes_a, int transposes_b, int m, int n, int k, u64 alpha,
                               u64 a, int a_type, int a_leading, int64_t a_stride,
                               u64 b, int b_type, int b_leading, int64_t b_stride, u64 beta,
                               u64 c, int c_type, int c_leading, int64_t c_stride, int batches, int compute, int) {
  if (a_leading < std::max(1, transposes_a ? k : m) || b_leading < std::max(1, transposes_b ? n : k) ||
      c_leading < std::max(1, m)) {
    return BLAS_INVALID_VALUE;
  }
  if (a_type != b_type || !TYPES.count(a_type) || (compute == COMPUTE_TF32 && a_type != SINGLE)) {
    return BLAS_NOT_SUPPORTED;
  }
  const std::lock_guard lock(device_mutex);
  const Type scalar = TYPES.at(c_type == DOUBLE ? DOUBLE : SINGLE);
  const double scale = Matrices{alpha, scalar}.get(0, 0, 0), keep = Matrices{beta, scalar}.get(0, 0, 0);
  const Matrices left{a, TYPES.at(a_type), transposes_a != 0, a_leading, a_stride};
  const Matrices right{b, TYPES.at(b_type), transposes_b != 0, b_leading, b_stride};
  const Matrices result{c, TYPES.at(c_type), false, c_leading, c_stride};
  const u64 kept_bits = compute == COMPUTE_TF32 ? ~0ull << 13 : ~0ull;
  const auto work = [=] { multiply(batches, m, n, k, scale, left, right, keep, result, kept_bits); };
  return submit(handle->stream, "a matrix product", work) ? BLAS_EXECUTION_FAILED : BLAS_SUCCESS;
}

int cublasGemmEx(Handle* handle, int transposes_a, int transposes_b, int m, int n, int k, u64 alpha,
                 u64 a, int a_type, int a_leading, u64 b, int b_type, int b_leading, u64 beta,
                 u64 c, int c_type, int c_leading, int compute, int algorithm) {
  return cublasGemmStridedBatchedEx(handle, transposes_a, transposes_b, m, n, k, alpha, a, a_type, a_leading, 0,
                                    b, b_type, b_leading, 0, beta, c, c_type, c_leading, 0, 1, compute, algorithm);
}
}
