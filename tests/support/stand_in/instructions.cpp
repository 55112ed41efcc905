// What each PTX instruction does.
//
// Integers are computed in 128 bits, and floats as doubles. Rounding the double again gives the correctly rounded
// float for +, -, *, / and sqrt. Approximate instructions are exact here.
#include <algorithm>
#include <cstring>
#include <functional>
#include <stdexcept>

#include "grid.h"
#include "numbers.h"

namespace {

using std::string;

Integer integer(Step& s, int index) { return to_integer(s.bits(index), s.instruction.type); }
unsigned word(Step& s, int index) { return s.bits(index); }
int width(Step& s) { return s.instruction.type.bits; }
void set_integer(Step& s, Integer value) { s.set_bits(0, to_integer(value, s.instruction.result_type)); }

u64 flushed(u64 bits, Type type, bool flushes) {
  return flushes && type.bits == 32 && !(bits & 0x7f800000) ? bits & 0x80000000 : bits;
}

double real(Step& s, int index) {
  return to_real(flushed(s.bits(index), s.instruction.type, s.instruction.flushes), s.instruction.type);
}

template <class Real> void set_real(Step& s, Real value) {
  const Type type = s.instruction.result_type;
  if (s.instruction.saturates) value = value > 0 ? std::min<Real>(value, 1) : 0;
  s.set_bits(0, flushed(from_real(value, type), type, s.instruction.flushes));
}

// Arithmetic

void set_sum(Step& s, Integer a, Integer b, int sign, bool carry) {
  const Type plain{UNSIGNED, width(s)};
  const Integer total = to_integer(a, plain) + sign * (to_integer(b, plain) + carry);
  if (s.instruction.sets_carry) s.frame.carry = total >> width(s) & 1;
  set_integer(s, total);
}

Integer product(Step& s) { return Integer(__uint128_t(integer(s, 1)) * integer(s, 2)); }
Integer high_product(Step& s) { return product(s) >> width(s); }

void fused_multiply_add(Step& s) {
  const double a = real(s, 1), b = real(s, 2), c = real(s, 3);
  set_real(s, width(s) == 32 ? std::fmaf(a, b, c) : std::fma(a, b, c));
}

template <bool IS_MAXIMUM, bool KEEPS_NAN> void extreme(Step& s) {
  const double a = real(s, 1), b = real(s, 2);
  if (KEEPS_NAN && std::isunordered(a, b)) return set_real(s, NAN);
  if (a == b) return set_real(s, std::signbit(a) == IS_MAXIMUM ? b : a);
  set_real(s, IS_MAXIMUM ? std::fmax(a, b) : std::fmin(a, b));
}

void convert(Step& s) {
  const Type from = s.instruction.type, to = s.instruction.result_type;
  if (!from.is_float() && to.is_float()) return set_real(s, static_cast<long double>(integer(s, 1)));
  const Integer least = to.kind == SIGNED ? -(Integer(1) << (to.bits - 1)) : 0;
  const Integer most = least + (Integer(1) << to.bits) - 1;
  if (!from.is_float()) {
    return set_integer(s, s.instruction.saturates ? std::clamp(integer(s, 1), least, most) : integer(s, 1));
  }
  const double value = s.instruction.rounds_to_integer ? std::nearbyint(real(s, 1)) : real(s, 1);
  if (to.is_float()) return set_real(s, value);
  if (value != value) return set_integer(s, to.bits == 64 || from.bits == 64 ? Integer(1) << (to.bits - 1) : 0);
  set_integer(s, std::clamp(Integer(std::clamp(value, -0x1p65, 0x1p65)), least, most));
}

template <class Number> int relation(Number a, Number b) {
  return a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED;
}

bool compares(Step& s) {
  const int a = s.instruction.group_size, b = a + 1;
  const bool is_float = s.instruction.type.is_float();
  const int found = is_float ? relation(real(s, a), real(s, b)) : relation(integer(s, a), integer(s, b));
  return found & s.instruction.comparison;
}

template <class Combine> void set_predicate(Step& s) {
  const size_t results = s.instruction.group_size;
  const bool holds = compares(s), other = s.instruction.operands.size() == results + 2 || s.bits(results + 2);
  s.set_bits(0, Combine()(holds, other));
  if (results == 2) s.set_bits(1, Combine()(!holds, other));
}

void set_mask(Step& s) {
  if (s.instruction.result_type.is_float()) set_real(s, double(compares(s)));
  else set_integer(s, -compares(s));
}

// Bits

void move(Step& s) {
  const int parts = s.instruction.group_size, bits = width(s) / parts;
  const Type part{UNSIGNED, bits};
  if (s.instruction.group_start == 0) {
    const u64 whole = s.bits(parts);
    for (int index = 0; index < parts; ++index) s.set_bits(index, to_integer(whole >> index * bits, part));
    return;
  }
  u64 whole = 0;
  for (int index = 0; index < parts; ++index) whole |= to_integer(s.bits(1 + index), part) << index * bits;
  s.set_bits(0, whole);
}

int bit_length(u64 value) { return value ? 64 - __builtin_clzll(value) : 0; }
int highest_bit(Step& s) { return bit_length(integer(s, 1) < 0 ? ~integer(s, 1) : integer(s, 1)) - 1; }
u64 joined(Step& s) { return u64(word(s, 2)) << 32 | word(s, 1); }

void reverse_bits(Step& s) {
  u64 result = 0;
  for (int bit = 0; bit < width(s); ++bit) result = result << 1 | (s.bits(1) >> bit & 1);
  set_integer(s, result);
}

void extract_field(Step& s) {
  const int start = std::min(word(s, 2) & 255, 64u), length = std::min(word(s, 3) & 255, 64u);
  set_integer(s, length ? to_integer(integer(s, 1) >> start, {s.instruction.type.kind, length}) : 0);
}

void insert_field(Step& s) {
  const int start = std::min(word(s, 3) & 255, 64u), length = std::min(word(s, 4) & 255, 64u);
  const __uint128_t mask = ((__uint128_t(1) << length) - 1) << start;
  set_integer(s, (s.bits(2) & ~mask) | (__uint128_t(s.bits(1)) << start & mask));
}

void permute_bytes(Step& s) {
  unsigned result = 0;
  for (int place = 0; place < 4; ++place) {
    const unsigned choice = word(s, 3) >> 4 * place;
    const int8_t byte = joined(s) >> 8 * (choice & 7);
    result |= unsigned(uint8_t(choice & 8 ? byte >> 7 : byte)) << 8 * place;
  }
  set_integer(s, result);
}

template <bool IS_LEFT, bool WRAPS> void funnel_shift(Step& s) {
  const unsigned count = WRAPS ? word(s, 3) % 32 : std::min(word(s, 3), 32u);
  set_integer(s, joined(s) >> (IS_LEFT ? 32 - count : count));
}

// Memory. A shared address is an offset, which `cvta` turns into a generic one.

u64 base_of(Space space) { return space == SHARED ? reinterpret_cast<u64>(shared_memory) : 0; }

char* location(Step& s, int index, size_t size) {
  const Space space = s.instruction.space;
  const u64 address = space == SHARED ? word(s, index) : s.bits(index);
  if (address % size) throw std::runtime_error("an access is not aligned");
  if (space == SHARED && address + size > SHARED_SIZE) throw std::runtime_error("an access is beyond shared memory");
  return space == GLOBAL ? allocated(address, size) : anywhere(base_of(space) + address, size);
}

u64 read(const char* source, int size) {
  u64 value = 0;
  std::memcpy(&value, source, size);
  return value;
}

void write(char* target, u64 value, int size) { std::memcpy(target, &value, size); }

void load(Step& s) {
  const int count = s.instruction.group_size, size = width(s) / 8;
  const char* source = location(s, count, count * size);
  for (int at = 0; at < count; ++at) s.set_bits(at, to_integer(read(source + at * size, size), s.instruction.type));
}

void store(Step& s) {
  const int count = s.instruction.group_size, size = width(s) / 8;
  char* target = location(s, 0, count * size);
  for (int at = 0; at < count; ++at) write(target + at * size, s.bits(1 + at), size);
}

void is_in_space(Step& s) {
  const bool is_shared = s.bits(1) - base_of(SHARED) < SHARED_SIZE, is_global = kind_of(s.bits(1)) != Memory::PAGEABLE;
  s.set_bits(0, s.instruction.space == (is_shared ? SHARED : is_global ? GLOBAL : PRIVATE));
}

// `update` takes the old bits and those of the operand. Threads do not interleave, so this is atomic as it stands.
template <class Update> void atomic(Step& s, Update update) {
  const int address = s.instruction.text[0] == 'a', size = width(s) / 8;  // `red` is `atom` without a result
  char* target = location(s, address, size);
  const u64 old = read(target, size);
  write(target, update(old, s.bits(address + 1)), size);
  if (address) s.set_bits(0, old);
}

template <class Combine> void atomic_integer(Step& s) {
  const Type type = s.instruction.type;
  atomic(s, [&](u64 old, u64 given) { return Combine()(to_integer(old, type), to_integer(given, type)); });
}

void atomic_float_add(Step& s) {
  const Type type = s.instruction.type;
  const auto value = [&](u64 bits) { return to_real(flushed(bits, type, true), type); };
  atomic(s, [&](u64 old, u64 given) { return flushed(from_real(value(old) + value(given), type), type, true); });
}

void compare_and_swap(Step& s) {
  atomic(s, [&](u64 old, u64) { return to_integer(old, s.instruction.type) == integer(s, 2) ? s.bits(3) : old; });
}

struct Least { Integer operator()(Integer a, Integer b) { return std::min(a, b); } };
struct Greatest { Integer operator()(Integer a, Integer b) { return std::max(a, b); } };
struct Latest { Integer operator()(Integer, Integer b) { return b; } };

// Other threads

// Null at first: the thread then waits for its warp, and comes to the same instruction again.
const Exchange* exchange(Step& s, u64 offer) {
  Frame& frame = s.frame;
  if (const Exchange* done = frame.exchange) return frame.exchange = nullptr, done;
  frame.offer = offer;
  frame.state = AT_EXCHANGE;
  --frame.position;
  return nullptr;
}

enum Shuffle { UP, DOWN, BUTTERFLY, INDEX };

template <Shuffle MODE> void shuffle(Step& s) {
  const int first = s.instruction.group_size;
  const Exchange* warp = exchange(s, s.bits(first));
  if (!warp) return;
  const int lane = s.frame.registers[LANE], by = word(s, first + 1) % WARP, control = word(s, first + 2);
  const int segment = control >> 8 & 31, start = lane & segment, limit = start | (control & 31 & ~segment);
  const int sources[] = {lane - by, lane + by, lane ^ by, start | (by & ~segment)}, source = sources[MODE];
  const bool is_valid = MODE == UP ? source >= limit : source <= limit;
  s.set_bits(0, warp->offers[is_valid ? source : lane]);
  if (first == 2) s.set_bits(1, is_valid);
}

// `decide` takes the masks of the lanes that said yes, and of all that took part.
template <class Decide> void vote(Step& s, u64 offer, unsigned members, Decide decide) {
  const Exchange* warp = exchange(s, offer);
  if (!warp) return;
  unsigned yes = 0;
  for (int lane = 0; lane < WARP; ++lane) yes |= unsigned(warp->offers[lane] & 1) << lane;
  s.set_bits(0, decide(yes & members & warp->lanes, members & warp->lanes));
}

unsigned ballot(unsigned yes, unsigned) { return yes; }

void call(Step& s) {
  Frame callee(*s.instruction.callee);
  std::copy_n(s.frame.registers.get(), SINK, callee.registers.get());
  for (size_t at = 0; at < s.instruction.operands.size(); ++at) callee.registers[FIRST_PARAMETER + at] = s.bits(at);
  callee.run();
  if (callee.state != DONE) throw std::runtime_error("waiting in a function that was not inlined is not implemented");
}

#define DOES(statement) [](Step& s) { statement; }
#define REAL(expression) DOES(set_real(s, expression))
#define INTEGER(expression) DOES(set_integer(s, expression))

const std::map<string, Handler> OF_FLOATS = {
    {"add", REAL(real(s, 1) + real(s, 2))},
    {"sub", REAL(real(s, 1) - real(s, 2))},
    {"mul", REAL(real(s, 1) * real(s, 2))},
    {"div", REAL(real(s, 1) / real(s, 2))},
    {"fma", fused_multiply_add},
    {"mad", fused_multiply_add},
    {"neg", REAL(-real(s, 1))},
    {"abs", REAL(std::fabs(real(s, 1)))},
    {"copysign", REAL(std::copysign(real(s, 2), real(s, 1)))},
    {"min", extreme<false, false>},
    {"max", extreme<true, false>},
    {"min.NaN", extreme<false, true>},
    {"max.NaN", extreme<true, true>},
    {"rcp", REAL(1 / real(s, 1))},
    {"sqrt", REAL(std::sqrt(real(s, 1)))},
    {"rsqrt", REAL(1 / std::sqrt(real(s, 1)))},
    {"ex2", REAL(std::exp2(real(s, 1)))},
    {"lg2", REAL(std::log2(real(s, 1)))},
    {"sin", REAL(std::sin(real(s, 1)))},
    {"cos", REAL(std::cos(real(s, 1)))},
    {"tanh", REAL(std::tanh(real(s, 1)))},
    {"testp.finite", DOES(s.set_bits(0, std::isfinite(real(s, 1))))},
    {"testp.infinite", DOES(s.set_bits(0, std::isinf(real(s, 1))))},
    {"testp.number", DOES(s.set_bits(0, !std::isnan(real(s, 1))))},
    {"testp.notanumber", DOES(s.set_bits(0, std::isnan(real(s, 1))))},
    {"atom.add", atomic_float_add},
};

const std::map<string, Handler> OF_INTEGERS = {
    {"add", DOES(set_sum(s, s.bits(1), s.bits(2), 1, false))},
    {"sub", DOES(set_sum(s, s.bits(1), s.bits(2), -1, false))},
    {"addc", DOES(set_sum(s, s.bits(1), s.bits(2), 1, s.frame.carry))},
    {"subc", DOES(set_sum(s, s.bits(1), s.bits(2), -1, s.frame.carry))},
    {"mul.lo", INTEGER(product(s))},
    {"mul.hi", INTEGER(high_product(s))},
    {"mul.wide", DOES(s.set_bits(0, product(s)))},
    {"mad.lo", DOES(set_sum(s, product(s), s.bits(3), 1, false))},
    {"mad.hi", DOES(set_sum(s, high_product(s), s.bits(3), 1, false))},
    {"mad.wide", DOES(s.set_bits(0, product(s) + s.bits(3)))},
    {"madc.lo", DOES(set_sum(s, product(s), s.bits(3), 1, s.frame.carry))},
    {"madc.hi", DOES(set_sum(s, high_product(s), s.bits(3), 1, s.frame.carry))},
    {"div", INTEGER(integer(s, 2) ? integer(s, 1) / integer(s, 2) : -1)},
    {"rem", INTEGER(integer(s, 2) ? integer(s, 1) % integer(s, 2) : -1)},
    {"neg", INTEGER(-integer(s, 1))},
    {"abs", INTEGER(std::max(integer(s, 1), -integer(s, 1)))},
    {"min", INTEGER(std::min(integer(s, 1), integer(s, 2)))},
    {"max", INTEGER(std::max(integer(s, 1), integer(s, 2)))},
    {"not", INTEGER(~s.bits(1))},
    {"and", INTEGER(s.bits(1) & s.bits(2))},
    {"or", INTEGER(s.bits(1) | s.bits(2))},
    {"xor", INTEGER(s.bits(1) ^ s.bits(2))},
    {"shl", INTEGER(word(s, 2) < 64 ? s.bits(1) << word(s, 2) : 0)},
    {"shr", INTEGER(integer(s, 1) >> std::min(word(s, 2), 64u))},
    {"shf.l.wrap", funnel_shift<true, true>},
    {"shf.l.clamp", funnel_shift<true, false>},
    {"shf.r.wrap", funnel_shift<false, true>},
    {"shf.r.clamp", funnel_shift<false, false>},
    {"popc", INTEGER(__builtin_popcountll(integer(s, 1)))},
    {"clz", INTEGER(width(s) - bit_length(integer(s, 1)))},
    {"bfind", INTEGER(highest_bit(s))},
    {"bfind.shiftamt", INTEGER(highest_bit(s) < 0 ? -1 : width(s) - 1 - highest_bit(s))},
    {"brev", reverse_bits},
    {"bfe", extract_field},
    {"bfi", insert_field},
    {"prmt", permute_bytes},
    {"atom.add", atomic_integer<std::plus<>>},
    {"atom.and", atomic_integer<std::bit_and<>>},
    {"atom.or", atomic_integer<std::bit_or<>>},
    {"atom.xor", atomic_integer<std::bit_xor<>>},
    {"atom.min", atomic_integer<Least>},
    {"atom.max", atomic_integer<Greatest>},
    {"atom.exch", atomic_integer<Latest>},
    {"atom.cas", compare_and_swap},
};

const std::map<string, Handler> OF_ANY_TYPE = {
    {"mov", move},
    {"cvt", convert},
    {"selp", DOES(s.set_bits(0, s.bits(s.bits(3) ? 1 : 2)))},
    {"set", set_mask},
    {"setp", set_predicate<std::logical_and<>>},
    {"setp.or", set_predicate<std::logical_or<>>},
    {"setp.xor", set_predicate<std::not_equal_to<>>},
    {"ld", load},
    {"ldu", load},
    {"st", store},
    {"cvta", DOES(s.set_bits(0, s.bits(1) + base_of(s.instruction.space)))},
    {"cvta.to", DOES(s.set_bits(0, s.bits(1) - base_of(s.instruction.space)))},
    {"isspacep", is_in_space},
    {"bra", DOES(s.frame.position = s.instruction.target)},
    {"call", call},
    {"ret", DOES(s.frame.state = DONE)},
    {"trap", [](Step&) { throw std::runtime_error("the kernel trapped"); }},
    {"membar", [](Step&) {}},
    {"fence", [](Step&) {}},
    {"bar.sync", DOES(s.frame.state = AT_BARRIER)},
    {"barrier.sync", DOES(s.frame.state = AT_BARRIER)},
    {"bar.warp", DOES(exchange(s, 0))},
    {"shfl.up", shuffle<UP>},
    {"shfl.down", shuffle<DOWN>},
    {"shfl.bfly", shuffle<BUTTERFLY>},
    {"shfl.idx", shuffle<INDEX>},
    {"activemask", DOES(vote(s, 1, ~0u, ballot))},
    {"vote.ballot", DOES(vote(s, s.bits(1), word(s, 2), ballot))},
    {"vote.all", DOES(vote(s, s.bits(1), word(s, 2), std::equal_to<>()))},
    {"vote.any", DOES(vote(s, s.bits(1), word(s, 2), std::logical_and<>()))},
};

}  // namespace

Handler handler_for(const string& opcode, const std::vector<string>& modifiers, Type type) {
  const string stem = opcode == "red" ? "atom" : opcode;
  std::vector<string> names;  // the most particular first
  if (modifiers.size() > 1) names.push_back(stem + "." + modifiers[0] + "." + modifiers[1]);
  for (const string& modifier : modifiers) names.push_back(stem + "." + modifier);
  names.push_back(stem);
  for (const string& name : names) {
    for (const auto* table : {type.is_float() ? &OF_FLOATS : &OF_INTEGERS, &OF_ANY_TYPE}) {
      if (const auto found = table->find(name); found != table->end()) return found->second;
    }
  }
  return nullptr;
}
