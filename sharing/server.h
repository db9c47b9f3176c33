#pragma once

#include <pthread.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "sharing/descriptor.h"
#include "sharing/messages.h"
#include "sharing/socket.h"

namespace gpumem::sharing {

// A block that an importer has. Its pages stay as they are until this is destroyed.
class Loan {
 public:
  virtual ~Loan() = default;

  virtual Layout layout() const = 0;
  // Empty past the last page.
  virtual std::optional<Bytes> PageSize(uint64_t page) const = 0;
  virtual absl::StatusOr<Descriptor> ExportPage(uint64_t page) = 0;
};

// Lends blocks to the user's other processes, from a thread of its own. An importer that ends, or
// breaks the protocol, loses its loans. None can hold the others up.
class Server {
 public:
  // These run on the server's thread. Lend gives null for a block that is not exported.
  using Lend = std::function<std::unique_ptr<Loan>(const BlockName&)>;
  using Complain = std::function<void(const absl::Status&)>;

  static absl::StatusOr<std::unique_ptr<Server>> Start(Lend lend, Complain complain);

  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { Stop(); }

  const ExporterId& id() const { return id_; }
  // Ends the thread and the connections. The loans last as long as the object.
  void Stop();

 private:
  struct Importer {
    Descriptor socket;
    absl::flat_hash_map<uint64_t, std::unique_ptr<Loan>> loans;
  };

  Server(Lend lend, Complain complain) : lend_(std::move(lend)), complain_(std::move(complain)) {}

  void Run();
  // False if it is to be tried again later.
  bool Admit();
  // False if the importer is to be dropped.
  bool Serve(Importer& importer);
  Packet Answer(Importer& importer, const Request& request);

  const Lend lend_;
  const Complain complain_;
  ExporterId id_{};
  Descriptor listener_;
  Descriptor stop_;
  std::optional<pthread_t> thread_;
  std::vector<Importer> importers_;
};

}  // namespace gpumem::sharing
