// A second process for the contract suite. CUDA does not survive a fork, so it is this program
// started again.

#pragma once

#include <sys/types.h>

#include <cstddef>
#include <type_traits>

namespace contract {

class OtherProcess {
 public:
  // The argument that starts one, and what it then does in place of the tests.
  static constexpr const char* kFlag = "--other-process";
  static int Serve();

  // It has the primary context of `device` current, and inherits descriptors as usual.
  explicit OtherProcess(int device = 0);
  OtherProcess(const OtherProcess&) = delete;
  OtherProcess& operator=(const OtherProcess&) = delete;
  ~OtherProcess() { Kill(); }

  // Runs a function there, which may capture only plain values. Its expectations count here.
  template <typename Function>
  auto Run(Function function) {
    using Result = std::invoke_result_t<Function>;
    if constexpr (std::is_void_v<Result>) {
      Run([function] { return function(), true; });
    } else {
      static_assert(std::is_trivially_copyable_v<Function> && sizeof(Function) <= kRoom &&
                    std::is_trivially_copyable_v<Result> && sizeof(Result) <= kRoom);
      const Body body = [](const void* closure, void* result) {
        *static_cast<Result*>(result) = (*static_cast<const Function*>(closure))();
      };
      Result result{};
      Call(body, &function, sizeof(function), &result, sizeof(result));
      return result;
    }
  }

  void Kill();

 private:
  static constexpr size_t kRoom = 256;
  using Body = void (*)(const void* closure, void* result);
  struct Message;

  void Call(Body body, const void* closure, size_t size, void* result, size_t result_size) const;

  pid_t pid_ = 0;
  int socket_ = -1;
};

}  // namespace contract
