// Kernels that are right for some arguments and have a planted fault for others.
#include "probe.h"

extern SHARED int lds[];

KERNEL copy(const int* x, int* y, int read_shift, int write_shift) {
  y[Thread() + write_shift] = x[Thread() + read_shift];
}

KERNEL copy_uniform(const int* __restrict x, int* __restrict y, int at) { y[Thread()] = x[at]; }

// Thread t reads what thread t ^ partner wrote, and then overwrites its own slot.
KERNEL exchange(int* y, int partner, int first_barrier, int second_barrier) {
  lds[Thread()] = Thread();
  if (first_barrier) Barrier();
  y[Thread()] = lds[Thread() ^ partner];
  if (second_barrier) Barrier();
  lds[Thread()] = 0;
}

// Only the first workgroup fills LDS.
KERNEL inherit(int* y) {
  if (Index() < 128) lds[Thread()] = Thread();
  Barrier();
  y[Thread()] = lds[Thread() ^ 1];
}

KERNEL scatter(int modulus) { lds[Thread() % modulus] = Thread(); }

KERNEL unknown_instruction(int* y) { y[Thread()] = __builtin_bitreverse32(y[Thread()]); }
KERNEL unknown_modifier(int* y) { y[Thread()] = __builtin_popcount(y[Thread()]); }
