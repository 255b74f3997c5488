// Stands in for libcuda. It logs each call, and fails where the real driver would.
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

namespace {
constexpr int kInvalidValue = 1, kInvalidImage = 200, kInvalidContext = 201;
std::string calls;
thread_local std::vector<std::uintptr_t> contexts;
thread_local int capture_mode = 0;
int shared_limit = 48 << 10;

template <typename... Numbers>
int note(const char* name, Numbers... numbers) {
  calls += name;
  ((calls += " " + std::to_string(std::uintptr_t(numbers))), ...);
  calls += "\n";
  return 0;
}
std::uintptr_t current() { return contexts.empty() ? 0 : contexts.back(); }
}  // namespace

extern "C" {
const char* take_calls() {
  static std::string taken;
  taken = std::move(calls);
  calls.clear();
  return taken.c_str();
}

int cuGetErrorName(int status, const char** name) {
  *name = status == kInvalidValue ? "CUDA_ERROR_INVALID_VALUE" : "CUDA_ERROR_OTHER";
  return 0;
}
int cuInit(unsigned flags) { return flags; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(std::uintptr_t* context, int device) {
  return *context = 100 + device, 0;
}
int cuCtxGetCurrent(std::uintptr_t* context) { return *context = current(), 0; }
int cuCtxPushCurrent_v2(std::uintptr_t context) {
  return contexts.push_back(context), note("push", context);
}
int cuCtxPopCurrent_v2(std::uintptr_t* context) {
  *context = current();
  contexts.pop_back();
  return note("pop");
}
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }
int cuModuleLoadData(std::uintptr_t* module, const void* image) {
  if (std::memcmp(image, "\177ELF", 4)) return kInvalidImage;
  return (*module = current()) ? note("load", capture_mode) : kInvalidContext;
}
int cuModuleGetFunction(std::uintptr_t* function, std::uintptr_t module, const char*) {
  return *function = module, 0;
}
int cuFuncSetAttribute(std::uintptr_t, int attribute, int value) {
  return attribute == 8 ? shared_limit = value, 0 : kInvalidValue;
}
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
struct Config {
  unsigned gx, gy, gz, bx, by, bz, shared;
  std::uintptr_t stream;
  const int* attributes;
  unsigned count;
};
int cuLaunchKernelEx(const Config* c, std::uintptr_t function, std::int64_t** arguments,
                     void** extra) {
  if (function != current()) return kInvalidContext;
  if (int(c->shared) > shared_limit || extra || c->gy * c->gz * c->by * c->bz != 1)
    return kInvalidValue;
  const bool early = c->count == 1 && c->attributes[0] == 6 && c->attributes[2] == 1;
  return note(early ? "early launch" : "launch", c->gx, c->bx, c->shared, c->stream, capture_mode,
              arguments[0][0], arguments[0][3], *arguments[1], *arguments[2], *arguments[3]);
}
}
