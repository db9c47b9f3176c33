#include "tests/simulator/other_process.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "tests/simulator/contract.h"

namespace contract {
namespace {

// Both processes have the same code, at different addresses.
uintptr_t CodeOrigin() { return reinterpret_cast<uintptr_t>(&OtherProcess::Serve); }

}  // namespace

struct OtherProcess::Message {
  alignas(std::max_align_t) std::array<std::byte, kRoom> bytes;
  uintptr_t body;
  bool failed;
};

int OtherProcess::Serve() {
  Message call{};
  while (recv(STDIN_FILENO, &call, sizeof(call), 0) > 0) {
    Message answer{};
    reinterpret_cast<Body>(CodeOrigin() + call.body)(call.bytes.data(), answer.bytes.data());
    answer.failed = testing::Test::HasFailure();
    std::fflush(nullptr);
    send(STDIN_FILENO, &answer, sizeof(answer), MSG_NOSIGNAL);
  }
  return 0;
}

OtherProcess::OtherProcess(int device) {
  std::array<int, 2> ends{};
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), 0);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  const std::array<const char*, 3> words = {"/proc/self/exe", kFlag, nullptr};
  EXPECT_EQ(
      posix_spawn(&pid_, words[0], &actions, nullptr, const_cast<char**>(words.data()), environ),
      0);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  socket_ = ends[0];
  Run([device] {
    CUcontext context = nullptr;
    EXPECT_OK(cuInit(0));
    EXPECT_OK(cuDevicePrimaryCtxRetain(&context, device));
    EXPECT_OK(cuCtxSetCurrent(context));
  });
}

void OtherProcess::Call(Body body, const void* closure, size_t size, void* result,
                        size_t result_size) const {
  Message message{.body = reinterpret_cast<uintptr_t>(body) - CodeOrigin()};
  std::memcpy(message.bytes.data(), closure, size);
  ASSERT_GT(send(socket_, &message, sizeof(message), MSG_NOSIGNAL), 0);
  ASSERT_GT(recv(socket_, &message, sizeof(message), 0), 0) << "the other process has ended";
  EXPECT_FALSE(message.failed) << "in the other process";
  std::memcpy(result, message.bytes.data(), result_size);
}

void OtherProcess::Kill() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
  close(socket_);
  pid_ = 0;
}

}  // namespace contract

int main(int argc, char** argv) {
  if (argc == 2 && std::string_view(argv[1]) == contract::OtherProcess::kFlag) {
    return contract::OtherProcess::Serve();
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
