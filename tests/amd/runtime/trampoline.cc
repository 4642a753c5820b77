// Lets the shipped HIP handlers run on XLA's CPU platform, which has no stream and no device.
#include <algorithm>
#include <cstring>
#include <utility>

#include "machine/fault.h"
#include "runtime/state.h"
#include "xla/ffi/api/c_api.h"

namespace amd {
namespace {

u64 ElementBytes(XLA_FFI_DataType type) {
  switch (type) {
    case XLA_FFI_DataType_S16:
    case XLA_FFI_DataType_U16:
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16:
      return 2;
    case XLA_FFI_DataType_S32:
    case XLA_FFI_DataType_U32:
    case XLA_FFI_DataType_F32:
      return 4;
    case XLA_FFI_DataType_S64:
    case XLA_FFI_DataType_U64:
    case XLA_FFI_DataType_F64:
    case XLA_FFI_DataType_C64:
      return 8;
    case XLA_FFI_DataType_C128:
      return 16;
    default:
      return 1;
  }
}

Region RegionOf(const void* raw, std::string name, bool writable) {
  const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(raw);
  u64 size = ElementBytes(buffer.dtype);
  for (i64 axis = 0; axis < buffer.rank; ++axis) size *= buffer.dims[axis];
  return {std::move(name), reinterpret_cast<u64>(buffer.data), size, writable};
}

// Results start as NaNs, so that an element that no kernel writes cannot pass for right.
void LendBuffers(const XLA_FFI_CallFrame& frame, bool poison) {
  call_buffers.clear();
  for (i64 i = 0; i < frame.args.size; ++i) {
    call_buffers.push_back(RegionOf(frame.args.args[i], Join("operand ", i), false));
  }
  for (i64 i = 0; i < frame.rets.size; ++i) {
    const bool last = i + 1 == frame.rets.size;
    const Region result =
        RegionOf(frame.rets.rets[i], last ? "the workspace" : Join("result ", i), true);
    const bool fresh = std::ranges::none_of(call_buffers, [&](const Region& other) {
      return other.size > 0 && other.begin == result.begin;
    });
    if (poison && fresh && result.size)
      std::memset(reinterpret_cast<void*>(result.begin), 0xff, result.size);
    call_buffers.push_back(result);
  }
}

thread_local Device* call_device;

XLA_FFI_Error* Call(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    return handler(frame);
  }
  std::unique_lock lock(state.mutex);
  call_device = &state.devices.at(state.selected);
  const bool runs = state.mode != Mode::kRecordOnly;
  lock.unlock();
  LendBuffers(*frame, runs);

  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = &call_device->stream;
    return nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* args) -> XLA_FFI_Error* {
    args->device_ordinal = call_device->ordinal;
    return nullptr;
  };
  XLA_FFI_CallFrame patched = *frame;
  patched.api = &api;
  // XLA's GPU runtime has this stage before it executes a program, and its CPU runtime has not.
  patched.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = handler(&patched)) return error;
  patched.stage = XLA_FFI_ExecutionStage_EXECUTE;
  executing = true;
  XLA_FFI_Error* error = handler(&patched);
  executing = false;
  return error;
}

// A handler is a bare function pointer, so each wrapped one needs a function of its own.
constexpr size_t kSlots = 64;
std::vector<XLA_FFI_Handler*> wrapped;

template <size_t... kSlot>
constexpr std::array<XLA_FFI_Handler*, kSlots> Trampolines(std::index_sequence<kSlot...>) {
  return {[](XLA_FFI_CallFrame* frame) { return Call(wrapped[kSlot], frame); }...};
}

}  // namespace

// Null when no slot is left.
AMD_EXPORT XLA_FFI_Handler* emulator_wrap(XLA_FFI_Handler* handler) {
  if (wrapped.size() == kSlots) return nullptr;
  wrapped.push_back(handler);
  return Trampolines(std::make_index_sequence<kSlots>())[wrapped.size() - 1];
}

}  // namespace amd
