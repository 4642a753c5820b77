// Exercises the parallel-for and the scratch memory on a stand-in pool, for ThreadSanitizer.
// Usage: parallel_stress SCENARIO
#include <atomic>
#include <latch>
#include <map>

#include "core/error.h"
#include "cpu/kernels/tasks.h"
#include "thread_pool.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {
namespace {

constexpr double kHeavy = 1e6;  // Nanoseconds: always worth every thread.
constexpr int kRounds = 200;

// The counts are plain ints, so the sanitizer sees any item that is shared or not waited for.
void CountItems(const Pool& pool, int64_t count) {
  const Scratch<int> visits(count);
  for (int64_t i = 0; i < count; ++i) visits[i] = 0;
  ParallelRanges(pool, count, kHeavy, [&](int64_t begin, int64_t end) {
    const Scratch<int> own(end - begin);
    for (int64_t i = begin; i < end; ++i) own[i - begin] = 1;
    std::this_thread::yield();
    for (int64_t i = begin; i < end; ++i) visits[i] += own[i - begin];
  });
  for (int64_t i = 0; i < count; ++i)
    Require(visits[i] == 1, "item ", i, " ran ", visits[i], " times");
}

void CountOften(const Pool& pool) {
  for (int round = 0; round < kRounds; ++round) CountItems(pool, round % 70);
}

void EachItemOnce() {
  ThreadPool workers(3);
  CountOften(workers.Lend(4));
}

// Each item waits for the others, so this ends only if three threads take part.
void WorkersTakePart() {
  ThreadPool workers(2);
  std::latch all_begun(3);
  ParallelFor(workers.Lend(3), 3, kHeavy, [&](int64_t item) {
    all_begun.arrive_and_wait();
    std::this_thread::sleep_for(
        std::chrono::milliseconds(5 * item));  // Outlasts the caller's spin.
  });
}

void CallersAreWorkers() {
  ThreadPool workers(2);
  Pool pool = workers.Lend(3);
  for (int i = 0; i < 8; ++i) {
    workers.Schedule([](void* lent) { CountOften(*static_cast<Pool*>(lent)); }, &pool);
  }
  CountOften(pool);
  workers.Stop();
}

// The tasks run when the pool is destroyed, long after their calls have returned.
void NoWorkerIsFree() {
  ThreadPool workers(0);
  CountOften(workers.Lend(8));
}

void SchedulingFails() {
  CountOften({4, nullptr, [](void*, void (*)(void*), void*) { throw std::runtime_error("full"); }});
}

void LightWorkWakesNobody() {
  int scheduled = 0;
  const Pool pool{64, &scheduled,
                  [](void* count, void (*)(void*), void*) { ++*static_cast<int*>(count); }};
  ParallelFor(pool, 100, 10, [](int64_t) {});
  Require(scheduled == 0, "woke ", scheduled, " workers");
}

void ExceptionsReachTheCaller() {
  ThreadPool workers(3);
  for (int round = 0; round < kRounds; ++round) {
    std::atomic<int> running = 0;
    bool caught = false;
    try {
      ParallelFor(workers.Lend(4), 20, kHeavy, [&](int64_t item) {
        ++running;
        std::this_thread::yield();
        --running;
        if (item >= round % 20) Scratch<double> too_large(INT64_MAX / 2);
      });
    } catch (const std::bad_alloc&) {
      caught = true;
    }
    Require(caught && running == 0, "round ", round, " lost its exception or left an item running");
    CountItems(workers.Lend(4), 20);
  }
}

}  // namespace

void RunScenario(const std::string& name) {
  const std::map<std::string, void (*)()> scenarios = {
      {"each_item_once", EachItemOnce},
      {"workers_take_part", WorkersTakePart},
      {"callers_are_workers", CallersAreWorkers},
      {"no_worker_is_free", NoWorkerIsFree},
      {"scheduling_fails", SchedulingFails},
      {"light_work_wakes_nobody", LightWorkWakesNobody},
      {"exceptions_reach_the_caller", ExceptionsReachTheCaller}};
  scenarios.at(name)();
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA

int main(int, char** arguments) { jax_devops::cpu::JAX_DEVOPS_ISA::RunScenario(arguments[1]); }
