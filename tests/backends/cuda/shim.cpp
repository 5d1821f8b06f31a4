// Runs a grid on the host: block after block, with a fiber for each thread of a kernel that waits or swaps.
#undef _FORTIFY_SOURCE  // which forbids a jump to another stack
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct Dim { unsigned x, y; };
extern "C" { Dim threadIdx, blockIdx, blockDim, gridDim; }
alignas(16) unsigned char shared_memory[256 << 10];

namespace {
enum State { READY, WAITING, DONE, SHUFFLING };
struct Fiber { jmp_buf place; State state; bool exists; unsigned long long offered, taken; unsigned lane_mask; } fibers[1024], *current;
jmp_buf scheduler;
void (*kernel)(void**);
void** arguments;
const char* fault;
const unsigned MARGIN = 1024;

void leave(State state) {
  current->state = state;
  if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

void work() {
  for (;;) { kernel(arguments); leave(DONE); }
}

void resume(Fiber* fiber) {
  current = fiber;
  if (_setjmp(scheduler)) return;
  if (fiber->exists) _longjmp(fiber->place, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = 1 << 17;
  context.uc_stack.ss_sp = malloc(context.uc_stack.ss_size);
  makecontext(&context, work, 0);
  fiber->exists = true;
  setcontext(&context);
}

// Completes the shuffle of each warp whose threads have all come to one. Gives the number of threads that go on.
unsigned finish_shuffles(unsigned count) {
  unsigned released = 0;
  for (Fiber* warp = fibers; warp + 32 <= fibers + count; warp += 32) {
    unsigned arrived = 0;
    for (unsigned lane = 0; lane < 32; lane++) arrived += warp[lane].state == SHUFFLING;
    for (unsigned lane = 0; arrived == 32 && lane < 32; lane++, released++)
      warp[lane].taken = warp[lane ^ warp[lane].lane_mask].offered, warp[lane].state = READY;
  }
  return released;
}

// A thread runs alone until it waits, and the order flips each time, so a missing barrier spoils the result.
void run_block(unsigned count, bool needs_fibers) {
  static bool backwards;
  for (unsigned at = 0; at < count; at++) fibers[at].state = READY;
  for (;;) {
    unsigned in[4] = {};
    backwards = !backwards;
    for (unsigned turn = 0; turn < count; turn++) {
      unsigned at = backwards ? count - 1 - turn : turn;
      threadIdx = {at % blockDim.x, at / blockDim.x};
      if (!needs_fibers) { kernel(arguments); fibers[at].state = DONE; }
      if (fibers[at].state == READY) resume(fibers + at);
      in[fibers[at].state]++;
    }
    if (in[DONE] == count) return;
    if (in[READY] || (in[SHUFFLING] && finish_shuffles(count))) continue;
    if (in[SHUFFLING]) fault = "some threads of a warp missed a shuffle";
    if (in[DONE]) fault = "some threads of a block ended while others waited at a barrier";
    for (unsigned at = 0; at < count; at++)
      if (fibers[at].state != DONE) fibers[at].state = READY;
  }
}
}  // namespace

extern "C" {
void __syncthreads() { leave(WAITING); }
void let_others_run() { leave(READY); }
unsigned long long exchange_in_warp(unsigned long long bits, unsigned lane_mask) {
  current->offered = bits, current->lane_mask = lane_mask;
  leave(SHUFFLING);
  return current->taken;
}
void check_aligned(const void* address, unsigned size) {
  if ((unsigned long)address % size) fault = "a misaligned atomic";
}

// The kernels are compiled with the sanitiser's checks, which end up here.
#define UNDEFINED(name) void __ubsan_handle_##name() { fault = "undefined behaviour: " #name; }
UNDEFINED(add_overflow) UNDEFINED(sub_overflow) UNDEFINED(mul_overflow) UNDEFINED(negate_overflow)
UNDEFINED(divrem_overflow) UNDEFINED(shift_out_of_bounds) UNDEFINED(float_cast_overflow) UNDEFINED(out_of_bounds)
void __ubsan_handle_type_mismatch_v1() { fault = "a misaligned load or store"; }

const char* launch(void (*entry)(void**), void** values, bool needs_fibers, unsigned gx, unsigned gy, unsigned bx,
                   unsigned by, unsigned shared_bytes) {
  kernel = entry, arguments = values, gridDim = {gx, gy}, blockDim = {bx, by}, fault = nullptr;
  for (unsigned block = gx * gy; block--;) {
    blockIdx = {block % gx, block / gx};
    if (shared_bytes) memset(shared_memory, 0xFF, shared_bytes + MARGIN);  // which reads as NaN
    run_block(bx * by, needs_fibers);
    for (unsigned at = 0; shared_bytes && at < MARGIN; at++)
      if (shared_memory[shared_bytes + at] != 0xFF) fault = "a write beside the block's shared memory";
  }
  return fault;
}
}
