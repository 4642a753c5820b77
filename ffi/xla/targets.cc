// Joins each op's checks to each back end's kernel.
#include "xla/targets.h"

#include "ascend/kernels.h"
#include "core/error.h"
#include "cpu/dispatch.h"
#include "cpu/pages.h"
#include "gpu/launch.h"
#include "ops/parse.h"
#include "xla/frame.h"

namespace jax_devops::xla {
namespace {

template <class Op>
constexpr const char* kName = nullptr;
#define JAX_DEVOPS_NAME(Op, name) \
  template <>                     \
  constexpr const char* kName<ops::Op> = #name;
JAX_DEVOPS_FOR_EACH_OP(JAX_DEVOPS_NAME)
#undef JAX_DEVOPS_NAME

template <class Op>
Op Checked(Call& call) {
  Op op{};
  ops::Parse(call, op);
  call.Finish();
  return op;
}

template <class Op>
void RunOnCpu(Call& call, Frame& frame) {
  const Op op = Checked<Op>(call);
  if (call.IsEmpty()) return;
  for (const Buffer& result : call.results) cpu::PreferHugePagesOnce(result.data, result.bytes());
  cpu::Selected<Op>()(op, frame.pool());
}

template <class Op, Vendor vendor>
void RunOnGpu(Call& call, Frame& frame) {
  Require(!call.results.empty() && call.results.back().dtype == Dtype::kU8 &&
              call.results.back().rank() == 1,
          "the last result must be the workspace, a uint8 vector");
  const Buffer workspace = call.results.back();
  call.results.pop_back();
  const Op op = Checked<Op>(call);
  if (!call.IsEmpty()) gpu::Run(op, frame.stream(vendor, workspace));
}

template <class Op>
void RunOnAscend(Call& call, Frame& frame) {
  const Op op = Checked<Op>(call);
  try {
    if (!call.IsEmpty()) ascend::Run(op);
  } catch (const ascend::NeedsInfOrNan&) {
    cpu::Selected<Op>()(op, frame.pool());
  }
}

template <class Op, void (*body)(Call&, Frame&), XLA_FFI_Handler_Traits traits = 0>
Target Make(const char* backend) {
  XLA_FFI_Handler* handler = [](XLA_FFI_CallFrame* frame) {
    return Handle(frame, kName<Op>, traits, body);
  };
  return {backend, kName<Op>, reinterpret_cast<void*>(handler)};
}

template <class Op>
void Add(std::vector<Target>& targets) {
  if (cpu::Selected<Op>()) targets.push_back(Make<Op, RunOnCpu<Op>>("cpu"));
  if constexpr (requires(Op op, Stream stream) { gpu::Run(op, stream); }) {
    // Launches only queue work on the stream, so XLA may capture and replay them.
    constexpr auto kTraits = XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
    targets.push_back(Make<Op, RunOnGpu<Op, Vendor::kHip>, kTraits>("hip"));
    targets.push_back(Make<Op, RunOnGpu<Op, Vendor::kCuda>, kTraits>("cuda"));
  }
  if constexpr (requires(Op op) { ascend::Run(op); })
    targets.push_back(Make<Op, RunOnAscend<Op>>("ascend"));
}

}  // namespace

std::vector<Target> Targets() {
  std::vector<Target> targets;
#define JAX_DEVOPS_ADD(Op, name) Add<ops::Op>(targets);
  JAX_DEVOPS_FOR_EACH_OP(JAX_DEVOPS_ADD)
#undef JAX_DEVOPS_ADD
  return targets;
}

}  // namespace jax_devops::xla
