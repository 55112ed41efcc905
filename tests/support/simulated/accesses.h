// What the scheduler and the check of accesses know of each other.
#pragma once

// A thread, with counts that rise whenever its block passes a barrier and its warp a shuffle.
struct Visitor { long block, barriers, warp, shuffles, thread; };

Visitor visitor();  // the running thread
bool is_private(const void* address);
void fail(const char* why);

void forget_shared_accesses();
void forget_global_accesses();
