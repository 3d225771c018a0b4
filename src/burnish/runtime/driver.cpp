// Runs consecutive C++ launches in one call from Python.
#include <stdint.h>

using Kernel = int (*)(void* const* tensors, const int64_t* sizes, int threads);

// The table is fixed when a plan is loaded. For each launch it holds the kernel's address, the number of tensors and
// the number of sizes, and then the operands: grid, tensors, sizes. An operand is a register's number and a constant to
// add to it. A null address ends the table. Returns 0, or the number of the launch that failed, counted from 1.
extern "C" int drive(const int64_t* table, const int64_t* registers, int threads) {
  const auto operand = [&] {
    table += 2;
    return registers[table[-2]] + table[-1];
  };
  for (int launch = 1; *table; ++launch) {
    const auto kernel = reinterpret_cast<Kernel>(*table++);
    const int64_t tensor_count = *table++, size_count = *table++, grid = operand();
    void* tensors[tensor_count + 1];
    int64_t sizes[size_count + 1];
    for (int64_t i = 0; i < tensor_count; ++i) tensors[i] = reinterpret_cast<void*>(operand());
    for (int64_t i = 0; i < size_count; ++i) sizes[i] = operand();
    if (grid > 0 && kernel(tensors, sizes, threads)) return launch;
  }
  return 0;
}

[[gnu::noinline]] static void poison_stack() {
  char area[1 << 19];  // as much as a kernel's tiles may take
  __builtin_memset(area, 0xff, sizeof area);
  asm volatile("" : : "r"(area) : "memory");
}

// A kernel that leaves NaN where the next one will have its local arrays, so that reading one before writing it shows.
extern "C" int poison(void* const*, const int64_t*, int threads) {
#pragma omp parallel num_threads(threads)
  poison_stack();
  poison_stack();
  return 0;
}
