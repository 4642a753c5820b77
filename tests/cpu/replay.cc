// Runs recorded calls on the CPU kernels with no JAX, and so also under qemu. replay.py writes the
// calls to standard input and reads the results from standard output.
//
// Usage: replay INSTRUCTION_SET THREADS (start | end)
// That side of every buffer touches a page that may not be read, so an overrun is a crash.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <iostream>
#include <list>

#include "core/error.h"
#include "core/plans.h"
#include "cpu/dispatch.h"
#include "ops/parse.h"
#include "thread_pool.h"

namespace jax_devops {
namespace {

class GuardedMemory {
 public:
  GuardedMemory(size_t bytes, bool guards_end) {
    const size_t page = sysconf(_SC_PAGESIZE), inner = (bytes + page - 1) / page * page;
    size_ = inner + 2 * page;
    pages_ =
        static_cast<char*>(mmap(nullptr, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    Require(pages_ != MAP_FAILED, "mmap failed");
    // qemu refuses an empty range.
    Require(inner == 0 || !mprotect(pages_ + page, inner, PROT_READ | PROT_WRITE),
            "mprotect failed");
    std::memset(pages_ + page, 0x7b, inner);  // A large number in every type, if left unwritten.
    data = pages_ + page + (guards_end ? inner - bytes : 0);
  }
  GuardedMemory(const GuardedMemory&) = delete;
  ~GuardedMemory() { munmap(pages_, size_); }

  char* data;

 private:
  char* pages_;
  size_t size_;
};

template <class T>
T Read() {
  T value{};
  std::cin.read(reinterpret_cast<char*>(&value), sizeof(value));
  return value;
}

// A call, and all that it points to.
class Recording {
 public:
  explicit Recording(bool guards_end) : op_(ReadText()) {
    for (auto* buffers : {&call_.operands, &call_.results}) {
      for (auto left = Read<int64_t>(); left > 0; --left) {
        Buffer buffer{static_cast<Dtype>(Read<int64_t>()), ReadInts(), nullptr};
        char* data = memory_.emplace_back(buffer.bytes(), guards_end).data;
        if (buffers == &call_.operands) std::cin.read(data, buffer.bytes());
        buffer.data = data;
        buffers->push_back(buffer);
      }
    }
    for (auto left = Read<int64_t>(); left > 0; --left) {
      Attribute& attribute = call_.attributes.emplace_back(Attribute{ReadText(), false});
      const char kind = Read<char>();
      if (kind == '?') attribute.value = Read<bool>();
      if (kind == 'q') attribute.value = Read<int64_t>();
      if (kind == 'd') attribute.value = Read<double>();
      if (kind == 's') attribute.value = ReadText();
      if (kind == '[') attribute.value = ReadInts();
    }
  }

  void Run(const Pool& pool) const {
#define JAX_DEVOPS_RUN(Op, name) \
  if (op_ == #name) RunAs<ops::Op>(call_, pool);
    JAX_DEVOPS_FOR_EACH_OP(JAX_DEVOPS_RUN)
  }

  void WriteResults() const {
    for (const Buffer& result : call_.results) {
      std::cout.write(static_cast<const char*>(result.data), result.bytes());
    }
  }

 private:
  template <class Op>
  static void RunAs(Call call, const Pool& pool) {
    Op op{};
    ops::Parse(call, op);
    const std::string_view plan = PlanOf(call);
    call.Finish();
    const auto run = [&](const Planner& planner, int64_t) {
      cpu::Selected<Op>()(op, pool, planner);
    };
    if (!call.IsEmpty()) RunPlan("", run, plan, 0);
  }

  std::span<const int64_t> ReadInts() {
    auto& ints = ints_.emplace_back(Read<int64_t>());
    for (int64_t& each : ints) each = Read<int64_t>();
    return ints;
  }

  std::string_view ReadText() {
    std::getline(std::cin, texts_.emplace_back());
    return texts_.back();
  }

  std::list<std::vector<int64_t>> ints_;
  std::list<std::string> texts_;
  std::list<GuardedMemory> memory_;
  std::string_view op_;
  Call call_;
};

}  // namespace
}  // namespace jax_devops

int main(int, char** arguments) {
  std::ios::sync_with_stdio(false);
  jax_devops::cpu::SelectIsa(arguments[1]);
  ThreadPool workers(3);
  const jax_devops::Pool pool = workers.Lend(std::stoi(arguments[2]));
  while (std::cin.peek() != EOF) {
    const jax_devops::Recording recording(std::string_view(arguments[3]) == "end");
    recording.Run(pool);
    recording.WriteResults();
    std::cout.flush();
  }
}
