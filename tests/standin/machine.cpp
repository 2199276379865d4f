// The lock, the settings, and the start of the driver.

#include "machine.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace standin {
namespace {

auto& mutex = lasting<std::mutex>();
auto& tallies = lasting<std::map<std::string, size_t>>();
std::atomic<pid_t> started_in = 0;

} // namespace

int setting(const char* name, int otherwise) {
  const char* value = std::getenv((std::string("STANDIN_") + name).c_str());
  return value ? std::atoi(value) : otherwise;
}

size_t device_bytes() {
  return static_cast<size_t>(setting("GIB", 16)) << 30;
}

void tally(const char* name) {
  ++tallies[name];
}

void crash(const char* why) {
  std::fprintf(stderr, "stand-in: %s\n", why);
  std::abort();
}

CUresult call(const std::function<void()>& body) {
  pid_t starter = 0;
  if (!started_in.compare_exchange_strong(starter, getpid()) && starter != getpid()) {
    return CUDA_ERROR_NOT_INITIALIZED;
  }
  const std::lock_guard lock(mutex);
  try {
    body();
    return CUDA_SUCCESS;
  } catch (CUresult error) {
    return error;
  }
}

void wait_until(const std::function<bool()>& condition) {
  while (!condition()) {
    mutex.unlock();
    usleep(100);
    mutex.lock();
  }
}

} // namespace standin

using namespace standin;

extern "C" size_t standin_calls(const char* name) {
  const std::lock_guard lock(mutex);
  return tallies[name];
}

CUresult cuInit(unsigned) {
  return call([] { require(!setting("NO_DRIVER"), CUDA_ERROR_NO_DEVICE); });
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "refused by the stand-in";
  return CUDA_SUCCESS;
}
