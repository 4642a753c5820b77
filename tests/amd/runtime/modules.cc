// HIP's functions for modules and their kernels.
#include <cstdio>
#include <cstring>

#include "machine/symbols.h"
#include "runtime/api.h"

namespace amd {

// What module and function handles point to. Both belong to one device.
struct Function {
  const Device* device;
  const Kernel* kernel;
};
struct LoadedModule {
  const Device* device;
  CodeObject* code;
  std::deque<Function> functions = {};
  std::map<std::string, void*> globals = {};
};

namespace {

// A command that reads a code object which no control has added, and prints its assembly's stem.
const char* AssemblyFinder() { return std::getenv("AMD_EMULATOR_FIND_ASSEMBLY"); }

CodeObject& Identify(const void* image) {
  Require(std::memcmp(image, ELFMAG, SELFMAG) == 0, kInvalidImage, "it is no ELF file");
  const std::string_view bytes = WholeImage(image);
  for (CodeObject& known : state.code_objects) {
    if (known.image == bytes) return known;
  }
  Require(AssemblyFinder(), kInvalidImage,
          "it is none of the build directory's code objects; rebuild");
  return state.code_objects.emplace_back(CodeObject{"", std::string(bytes), nullptr});
}

std::string FindAssembly(const std::string& image) {
  std::string path = Join(std::getenv("TMPDIR") ?: "/tmp", "/code_object_XXXXXX");
  FILE* file = fdopen(mkstemp(path.data()), "wb");
  if (!file) Fail("cannot write ", path);
  std::fwrite(image.data(), 1, image.size(), file);
  std::fclose(file);
  const std::string command = Join(AssemblyFinder(), " '", path, "'");
  FILE* output = popen(command.c_str(), "r");
  char stem[4096] = {};
  const bool answered = output && std::fgets(stem, sizeof(stem), output);
  if (!output || pclose(output) != 0 || !answered) Fail("no assembly from ", command);
  return std::string(stem, std::strcspn(stem, "\n"));
}

const Module& AssemblyOf(CodeObject& code, const Device& device) {
  if (code.stem.empty()) code.stem = FindAssembly(code.image);
  if (!code.parsed) code.parsed = std::make_unique<Module>(code.stem, code.image);
  Require(device.architecture.Runs(code.parsed->architecture), kNoBinaryForGpu, code.parsed->path,
          " is not for ", device.architecture.name);
  return *code.parsed;
}

// Loading can wait for the device. If that waits in a collective for this thread, a job hangs.
void RequireInitializing() {
  Require(!executing, kInvalidValue, "a handler must load its modules before it executes");
}

void CheckLimits(const Launch& launch) {
  constexpr u32 kMaxThreads = 1024, kMaxGridYZ = 65535;
  const Kernel& kernel = *launch.kernel;
  u64 threads = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const u64 grid = launch.grid[axis], block = launch.block[axis];
    Require(grid > 0 && block > 0, kInvalidValue, kernel.name, " has an empty grid or block");
    Require(block <= kMaxThreads && grid * block <= UINT32_MAX &&
                grid <= (axis ? kMaxGridYZ : INT32_MAX),
            kInvalidValue, kernel.name, " has ", grid, " blocks of ", block, " on axis ", axis);
    threads *= block;
  }
  Require(threads <= kernel.max_workgroup_size, kLaunchFailure, kernel.name, " has ", threads,
          " threads in a block, but was compiled for ", kernel.max_workgroup_size);
  const u64 lds = u64{launch.dynamic_lds} + kernel.Directive("group_segment_fixed_size");
  Require(lds <= kernel.module->architecture.lds_bytes(), kInvalidValue, kernel.name, " wants ",
          lds, " bytes of LDS, more than there are");
}

std::vector<u8> LayOut(const Kernel& kernel, void** values) {
  std::vector<u8> bytes;
  for (const Argument& argument : kernel.arguments) {
    if (argument.hidden()) continue;
    Require(values, kInvalidValue, kernel.name, " got no arguments");
    bytes.resize(argument.offset + argument.size);
    std::memcpy(&bytes[argument.offset], *values++, argument.size);
  }
  return bytes;
}

// Needs the state's lock.
std::vector<Region> ReachableOn(int device) {
  if (!call_buffers.empty()) return call_buffers;
  std::vector<Region> regions;
  for (const auto& [data, allocation] : state.allocations) {
    if (allocation.device != device && allocation.device != kHost) continue;
    regions.push_back({"an allocation", reinterpret_cast<u64>(data), allocation.size, true});
  }
  return regions;
}

void Run(Launch launch, int device) {
  Lock lock(state.mutex);
  const Mode mode = state.mode;
  std::vector<Region> regions = ReachableOn(device);
  state.Note("run ", launch.kernel->name, " ", device);
  lock.unlock();
  if (mode == Mode::kProfile) launch.counters.resize(launch.kernel->program().size());
  if (mode != Mode::kRecordOnly) Dispatch(launch, std::move(regions));
  lock.lock();
  if (mode != Mode::kRun) state.records.push_back(ToJson(launch, device));
}

}  // namespace

Work KernelWork(const KernelParams& params) {
  Require(params.function, kInvalidHandle);
  const auto [device, kernel] = *params.function;
  Require(device->ordinal == current_device, kInvalidDevice, kernel->name, " was loaded on device ",
          device->ordinal, ", but device ", current_device, " is current");
  Require(!params.extra, kInvalidValue, "arguments in `extra` are not modelled");
  const Launch launch = {.kernel = kernel,
                         .grid = params.grid,
                         .block = params.block,
                         .dynamic_lds = params.dynamic_lds,
                         .arguments = LayOut(*kernel, params.arguments),
                         .counters = {}};
  CheckLimits(launch);
  return {[launch, ordinal = device->ordinal] { Run(launch, ordinal); }};
}

AMD_EXPORT int hipModuleLoadData(LoadedModule** module, const void* image) {
  return Api(__func__, [&](Lock&) {
    RequireInitializing();
    RequireNoCapture();
    const Device& device = DeviceAt(current_device);
    CodeObject& code = Identify(image);
    // Many of XLA's modules hold only constants, and need no assembly.
    if (!code.stem.empty()) AssemblyOf(code, device);
    state.Note("load ", device.ordinal);
    *module = new LoadedModule{&device, &code};
  });
}

AMD_EXPORT int hipModuleUnload(LoadedModule* module) {
  return Api(__func__, [&](Lock&) {
    for (const auto& [name, data] : module->globals) Free(data);
    delete module;
  });
}

AMD_EXPORT int hipModuleGetFunction(Function** function, LoadedModule* module, const char* name) {
  return Api(__func__, [&](Lock&) {
    Require(module, kInvalidHandle);
    const Module& assembly = AssemblyOf(*module->code, *module->device);
    const auto found = assembly.kernels.find(name);
    Require(found != assembly.kernels.end(), kNotFound, name, " is not in ", assembly.path);
    *function = &module->functions.emplace_back(Function{module->device, &found->second});
  });
}

// XLA keeps a program's constants in a module, and passes their addresses to kernels.
AMD_EXPORT int hipModuleGetGlobal(void** data, size_t* size, LoadedModule* module,
                                  const char* name) {
  return Api(__func__, [&](Lock&) {
    const std::optional<Symbol> symbol = FindSymbol(module->code->image, name);
    Require(symbol.has_value(), kNotFound, name);
    void*& copy = module->globals[name];
    if (!copy) {
      copy = std::memset(Allocate(symbol->size, module->device->ordinal), 0, symbol->size);
      if (symbol->data) std::memcpy(copy, symbol->data, symbol->size);
    }
    *data = copy;
    *size = symbol->size;
  });
}

// XLA only logs these two.
AMD_EXPORT int hipFuncGetAttribute(int* value) {
  return Api(__func__, [&](Lock&) { *value = 0; });
}

AMD_EXPORT int hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) {
  return Api(__func__, [&](Lock&) { *blocks = 1; });
}

AMD_EXPORT int hipModuleLaunchKernel(const Function* function, u32 grid_x, u32 grid_y, u32 grid_z,
                                     u32 block_x, u32 block_y, u32 block_z, u32 dynamic_lds,
                                     Stream* stream, void** arguments, void** extra) {
  return Api(__func__, [&](Lock& lock) {
    Work work = KernelWork({.block = {block_x, block_y, block_z},
                            .extra = extra,
                            .function = function,
                            .grid = {grid_x, grid_y, grid_z},
                            .arguments = arguments,
                            .dynamic_lds = dynamic_lds});
    Require(stream && stream->device == function->device->ordinal, kInvalidHandle,
            function->kernel->name, " is not on its device's stream");
    Queue(stream, std::move(work), lock);
  });
}

}  // namespace amd
