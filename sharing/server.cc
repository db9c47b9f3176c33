#include "sharing/server.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "base/thread.h"

namespace gpumem::sharing {

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Lend lend, Complain complain) {
  std::unique_ptr<Server> server(new Server(std::move(lend), std::move(complain)));
  if (TEMP_FAILURE_RETRY(getrandom(server->id_.data(), sizeof(ExporterId), 0)) < 0) {
    return absl::ErrnoToStatus(errno, "cannot name a socket");
  }
  absl::StatusOr<Descriptor> listener = Listen(server->id_);
  if (!listener.ok()) return listener.status();
  server->listener_ = *std::move(listener);
  absl::StatusOr<Descriptor> stop =
      Descriptor::Open("cannot open an eventfd", [] { return eventfd(0, EFD_CLOEXEC); });
  if (!stop.ok()) return stop.status();
  server->stop_ = *std::move(stop);

  const auto run = [](void* self) -> void* {
    static_cast<Server*>(self)->Run();
    return nullptr;
  };
  const absl::StatusOr<pthread_t> thread = StartThread("gpumem-sharing", run, server.get());
  if (!thread.ok()) return thread.status();
  server->thread_ = *thread;
  return server;
}

void Server::Stop() {
  if (!thread_) return;
  // This fails only if the program has closed descriptors that are not its own.
  if (eventfd_write(stop_.number(), 1) != 0) return;
  pthread_join(*thread_, nullptr);
  thread_.reset();
  listener_ = {};
  for (Importer& importer : importers_) importer.socket = {};
}

void Server::Run() {
  constexpr int kRetryMilliseconds = 100;
  constexpr size_t kFirstImporter = 2;
  bool admitting = true;
  std::vector<pollfd> watched;
  while (true) {
    watched = {{stop_.number(), POLLIN}, {admitting ? listener_.number() : -1, POLLIN}};
    for (const Importer& importer : importers_) {
      watched.push_back({importer.socket.number(), POLLIN});
    }
    if (poll(watched.data(), watched.size(), admitting ? -1 : kRetryMilliseconds) < 0) {
      poll(watched.data(), 1, kRetryMilliseconds);
    }
    if (watched[0].revents != 0) return;
    for (size_t i = importers_.size(); i-- > 0;) {
      if (watched[kFirstImporter + i].revents != 0 && !Serve(importers_[i])) {
        importers_.erase(importers_.begin() + static_cast<ptrdiff_t>(i));
      }
    }
    admitting = watched[1].revents == 0 || Admit();
  }
}

bool Server::Admit() {
  absl::StatusOr<Descriptor> socket = Accept(listener_);
  if (socket.ok()) {
    importers_.push_back({*std::move(socket), {}});
    return true;
  }
  complain_(socket.status());
  return absl::IsPermissionDenied(socket.status());
}

bool Server::Serve(Importer& importer) {
  const absl::StatusOr<Packet> packet = Receive(importer.socket, /*wanted=*/false);
  const std::optional<Request> request = packet.ok() ? ParseRequest(packet->bytes) : std::nullopt;
  if (!request) return false;
  const Packet answer = Answer(importer, *request);
  absl::Status sent = Send(importer.socket, answer);
  if (!sent.ok() && !absl::IsAborted(sent) && answer.attached.valid()) {
    // The kernel limits a user's descriptors in flight. That is no reason to end the other loans.
    complain_(sent);
    sent = Send(importer.socket, {Encode(Reply{Reply::Outcome::kCannotExport, request->number})});
  }
  return sent.ok();
}

Packet Server::Answer(Importer& importer, const Request& request) {
  const auto reply = [&](Reply::Outcome outcome, Layout layout = {}, Descriptor attached = {}) {
    return Packet{Encode(Reply{outcome, request.number, layout}), std::move(attached)};
  };
  const auto known = importer.loans.find(request.loan);
  if (request.kind == Request::Kind::kBorrow) {
    std::unique_ptr<Loan> loan = known == importer.loans.end() ? lend_(request.block) : nullptr;
    if (loan == nullptr) return reply(Reply::Outcome::kUnknown);
    return reply(Reply::Outcome::kDone, (importer.loans[request.loan] = std::move(loan))->layout());
  }
  if (known == importer.loans.end()) return reply(Reply::Outcome::kUnknown);
  if (request.kind == Request::Kind::kReturn) {
    importer.loans.erase(known);
    return reply(Reply::Outcome::kDone);
  }

  const std::optional<Bytes> size = known->second->PageSize(request.page);
  if (!size) return reply(Reply::Outcome::kUnknown);
  absl::StatusOr<Descriptor> page = known->second->ExportPage(request.page);
  if (page.ok()) return reply(Reply::Outcome::kDone, {Bytes(), *size, *size}, *std::move(page));
  complain_(page.status());
  return reply(Reply::Outcome::kCannotExport);
}

}  // namespace gpumem::sharing
