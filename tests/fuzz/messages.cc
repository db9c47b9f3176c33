// The input is a series of messages. Each is parsed as every kind, and sent to a server of the
// target's own.

#include "sharing/messages.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <atomic>
#include <set>

#include "absl/strings/str_split.h"
#include "sharing/server.h"
#include "tests/fuzz/support.h"
#include "tests/fuzz/targets.h"

namespace gpumem::fuzz {
namespace {

using sharing::Descriptor;
using sharing::Reply;
using sharing::Request;

constexpr uint64_t kPages = 2;
std::atomic<size_t> loans_alive = 0;

std::shared_ptr<const sharing::LentPage> PageNumber(uint64_t page) {
  return std::make_shared<const sharing::LentPage>(sharing::LentPage{page + 1, MiB(2)});
}

class CountedLoan final : public sharing::Loan {
 public:
  CountedLoan() { ++loans_alive; }
  ~CountedLoan() override { --loans_alive; }

  sharing::Layout layout() const override { return {KiB(1), MiB(3), MiB(4)}; }
  bool cached() const override { return false; }
  std::shared_ptr<const sharing::LentPage> PageAt(uint64_t page) const override {
    return page < kPages ? PageNumber(page) : nullptr;
  }
  absl::StatusOr<Descriptor> ExportPage(uint64_t /*page*/) override {
    return Descriptor::Open("eventfd", [] { return eventfd(0, 0); });
  }
};

bool IsExported(const sharing::BlockName& block) { return block.serial % 2 == 0; }

void CheckParsers(std::string_view bytes) {
  int readings = 0;
  const auto check = [&](const auto& message) {
    if (!message) return;
    ++readings;
    Require(sharing::Encode(*message) == bytes, "only what Encode writes is accepted");
  };
  const std::optional<Reply> reply = sharing::ParseReply(bytes);
  check(reply);
  check(sharing::ParseHandle(bytes));
  check(sharing::ParseRequest(bytes));
  Require(readings <= 1, "a message is of one kind");
  if (!reply) return;
  const auto [offset, size, span] = reply->layout;
  Require(offset >= Bytes() && size >= Bytes() && offset + size <= span && span * 1024 >= span,
          "a block lies within its pages, which are small enough for arithmetic");
}

// What a server should know of a connection.
struct Connection {
  std::set<uint64_t> loans;
  std::multiset<uint64_t> pages;
  bool watches = false;
};

bool AsksForMissingPage(const Request& request) {
  return request.kind == Request::Kind::kPage && request.page_id != request.page + 1;
}

// What a server should do with a request. Tells whether it grants it.
bool Grants(const Request& request, Connection& connection) {
  auto& [loans, pages, watches] = connection;
  if (request.kind == Request::Kind::kAwaitRecall) return watches = true;
  if (request.kind == Request::Kind::kDropPage) return !pages.extract(request.page_id).empty();
  if (request.kind == Request::Kind::kReturn) return loans.erase(request.loan) > 0;
  if (request.kind == Request::Kind::kPage) {
    const bool granted = loans.contains(request.loan) && request.page < kPages;
    if (granted && AsksForMissingPage(request)) pages.insert(request.page + 1);
    return granted;
  }
  return IsExported(request.block) && loans.insert(request.loan).second;
}

absl::StatusOr<sharing::Packet> Exchange(const Descriptor& socket, std::string_view bytes) {
  Require(Send(socket, {std::string(bytes)}).ok(), "the server is listening");
  pollfd watched{socket.number(), POLLIN};
  TEMP_FAILURE_RETRY(poll(&watched, 1, -1));
  return Receive(socket, /*wanted=*/true);
}

}  // namespace

void FuzzMessages(std::string_view input) {
  static const auto server =
      sharing::Server::Start(
          [](const auto& block) {
            return IsExported(block) ? std::make_unique<CountedLoan>() : nullptr;
          },
          [](const absl::Status& failure) {
            Require(false, "the server has no complaint", failure.message());
          })
          .value();
  CheckParsers(input);
  const Descriptor socket = sharing::Connect(server->id(), std::chrono::seconds(60)).value();
  Connection connection;
  for (const std::string_view bytes :
       absl::StrSplit(input, absl::ByLength(sharing::kMessageSize))) {
    CheckParsers(bytes);
    const std::optional<Request> request = sharing::ParseRequest(bytes);
    if (request && request->kind == Request::Kind::kAwaitRecall && connection.watches) {
      server->Recall({});  // Or it would never be answered.
    }
    const absl::StatusOr<sharing::Packet> answer = Exchange(socket, bytes);
    Require(answer.ok() == request.has_value(), "exactly the requests are answered");
    if (!request) break;
    const bool granted = Grants(*request, connection);
    const std::optional<Reply> reply = sharing::ParseReply(answer->bytes);
    Require(reply && reply->number == request->number &&
                (reply->outcome == Reply::Outcome::kDone) == granted &&
                answer->attached.valid() == (granted && AsksForMissingPage(*request)),
            "a connection gets the pages of its own loans, and no others");
    Require(loans_alive == connection.loans.size(), "the server keeps exactly the open loans");
    // Ends the connection from the server's side, which leaves nothing for the next input.
    if (bytes.end() == input.end()) Exchange(socket, "end").IgnoreError();
  }
  Require(loans_alive == 0, "an importer that breaks the protocol loses its loans");
}

}  // namespace gpumem::fuzz
