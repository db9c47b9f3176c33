#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "tests/shim/cuda/programs/driver/support.h"

namespace scenarios {

// Another process, which opens this one's blocks. Make it before CUDA's first use, and use it on
// one thread at a time. It ends when this process does.
class Borrower {
 public:
  Borrower() {
    std::array<int, 2> ends{};
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0);
    const bool is_child = fork() == 0;
    socket_ = ends[is_child ? 1 : 0];
    close(ends[is_child ? 0 : 1]);
    if (is_child) Serve();
  }

  // Returns once it has opened the block and closed it again.
  void Visit(CUdeviceptr block) const {
    CUipcMemHandle handle{};
    OK(cuIpcGetMemHandle(&handle, block));
    CHECK(Exchange(handle) == CUDA_SUCCESS);
  }

  // The reverse: this process opens a block of the other's, and closes it.
  void Borrow() const {
    CUipcMemHandle handle{};
    CHECK(TEMP_FAILURE_RETRY(write(socket_, "?", 1)) == 1);
    CHECK(TEMP_FAILURE_RETRY(read(socket_, &handle, sizeof(handle))) == sizeof(handle));
    OK(OpenAndClose(handle));
  }

 private:
  static CUresult OpenAndClose(const CUipcMemHandle& handle) {
    CUdeviceptr block = 0;
    const CUresult opened = cuIpcOpenMemHandle(&block, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    return opened == CUDA_SUCCESS ? cuIpcCloseMemHandle(block) : opened;
  }

  CUresult Exchange(const CUipcMemHandle& handle) const {
    CUresult result = CUDA_ERROR_UNKNOWN;
    CHECK(TEMP_FAILURE_RETRY(write(socket_, &handle, sizeof(handle))) == sizeof(handle));
    CHECK(TEMP_FAILURE_RETRY(read(socket_, &result, sizeof(result))) == sizeof(result));
    return result;
  }

  [[noreturn]] void Serve() const {
    for (const char* output : {"GPUMEM_REPORT", "GPUMEM_TRACE"}) unsetenv(output);
    UsePrimaryContext();
    const CUdeviceptr own = Allocate(kMiB);
    CUipcMemHandle handle{};
    for (ssize_t size = 0; (size = read(socket_, &handle, sizeof(handle))) > 0;) {
      if (size == sizeof(handle)) {
        const CUresult result = OpenAndClose(handle);
        send(socket_, &result, sizeof(result), MSG_NOSIGNAL);
      } else {
        OK(cuIpcGetMemHandle(&handle, own));
        send(socket_, &handle, sizeof(handle), MSG_NOSIGNAL);
      }
    }
    _exit(0);
  }

  int socket_ = -1;
};

}  // namespace scenarios
