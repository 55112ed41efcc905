// cuRAND's distributions, from the C++ library's generator. The numbers are not cuRAND's.
#include <random>

#include "memory.h"
#include "streams.h"

using Generator = std::mt19937_64;

namespace {

constexpr int RAND_LAUNCH_FAILED = 201, RAND_INTERNAL_ERROR = 999;

template <class Number, class Draw> int fill(uint64_t address, size_t count, Draw draw) {
  const Error error = submit(nullptr, "a draw", [&] {
    Number* numbers = reinterpret_cast<Number*>(allocated(address, count * sizeof(Number)));
    for (size_t index = 0; index < count; ++index) numbers[index] = draw();
  });
  return error ? RAND_LAUNCH_FAILED : SUCCESS;
}

// In (0, 1].
template <class Real> int fill_uniform(Generator* generator, uint64_t address, size_t count) {
  return fill<Real>(address, count, [&] { return 1 - std::uniform_real_distribution<Real>()(*generator); });
}

template <class Real> int fill_normal(Generator* generator, uint64_t address, size_t count, Real mean, Real deviation) {
  return fill<Real>(address, count, [&] { return std::normal_distribution<Real>(mean, deviation)(*generator); });
}

}  // namespace

extern "C" {

int not_supported() { return RAND_INTERNAL_ERROR; }

int curandCreateGenerator(Generator** generator, int) { return *generator = new Generator, SUCCESS; }
int curandDestroyGenerator(Generator* generator) { return delete generator, SUCCESS; }
int curandSetPseudoRandomGeneratorSeed(Generator* generator, uint64_t seed) { return generator->seed(seed), SUCCESS; }
int curandSetGeneratorOffset(Generator*, uint64_t) { return SUCCESS; }
int curandSetStream(Generator*, Stream*) { return SUCCESS; }

int curandGenerate(Generator* generator, uint64_t address, size_t count) {
  return fill<uint32_t>(address, count, std::ref(*generator));
}

int curandGenerateUniform(Generator* generator, uint64_t address, size_t count) {
  return fill_uniform<float>(generator, address, count);
}

int curandGenerateUniformDouble(Generator* generator, uint64_t address, size_t count) {
  return fill_uniform<double>(generator, address, count);
}

int curandGenerateNormal(Generator* generator, uint64_t address, size_t count, float mean, float deviation) {
  return fill_normal(generator, address, count, mean, deviation);
}

int curandGenerateNormalDouble(Generator* generator, uint64_t address, size_t count, double mean, double deviation) {
  return fill_normal(generator, address, count, mean, deviation);
}
}
