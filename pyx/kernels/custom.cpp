// Calls the C function of an op that a user defined.
#include "abi.h"

// The words are the function, the number of arrays, their addresses, and their sizes.
OPRUNTIME_KERNEL(call_custom) {
    static_assert(sizeof(void*) == sizeof(int64_t), "the words are handed over as pointers");
    const auto function = reinterpret_cast<void (*)(void* const*, const int64_t*)>(words[0]);
    const int64_t* arrays = words + 2;
    function(reinterpret_cast<void* const*>(arrays), arrays + words[1]);
    return kDone;
}
