#include "sharing/messages.h"

#include <gtest/gtest.h>

#include <string>

namespace gpumem::sharing {
namespace {

constexpr Handle kHandle{{1, 2}, {Address(3), 4}, {'g', 'p', 'u'}};
constexpr Request kRequest{Request::Kind::kPage, 1, 2, {Address(3), 4}, 5, 6};
constexpr Reply kReply{Reply::Outcome::kDone, 1, {KiB(1), MiB(3), MiB(4)}, 2, true};

TEST(Messages, EachParsesAsItselfAndAsNothingElse) {
  EXPECT_EQ(ParseHandle(Encode(kHandle)), kHandle);
  EXPECT_EQ(ParseRequest(Encode(kRequest)), kRequest);
  EXPECT_EQ(ParseReply(Encode(kReply)), kReply);
  EXPECT_FALSE(ParseHandle(Encode(kRequest)));
  EXPECT_FALSE(ParseRequest(Encode(kReply)));
  EXPECT_FALSE(ParseReply(Encode(kHandle)));
}

TEST(Messages, AnyOtherLengthIsRefused) {
  const std::string bytes = Encode(kRequest) + '\0';
  for (size_t size = 0; size <= bytes.size(); ++size) {
    EXPECT_EQ(ParseRequest(bytes.substr(0, size)).has_value(), size == kMessageSize) << size;
  }
}

TEST(Messages, WhateverParsesIsWhatEncodeWrites) {
  const auto check = [](const std::string& valid, auto parse) {
    for (size_t bit = 0; bit < valid.size() * 8; ++bit) {
      std::string bytes = valid;
      bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ (1 << bit % 8));
      const auto parsed = parse(bytes);
      EXPECT_TRUE(!parsed || Encode(*parsed) == bytes) << bit;
    }
  };
  check(Encode(kHandle), ParseHandle);
  check(Encode(kRequest), ParseRequest);
  check(Encode(kReply), ParseReply);
}

TEST(Messages, UnknownKindsAndBlocksOutsideTheirPagesAreRefused) {
  EXPECT_FALSE(ParseRequest(Encode(Request{.kind = Request::Kind{0}})));
  EXPECT_FALSE(ParseReply(Encode(Reply{.outcome = Reply::Outcome{4}})));
  for (const Layout layout : {Layout{MiB(2), MiB(3), MiB(4)}, Layout{Bytes(-1), MiB(1), MiB(4)},
                              Layout{MiB(1), Bytes(-1), MiB(4)}, Layout{{}, MiB(1), Bytes(-1)}}) {
    EXPECT_FALSE(ParseReply(Encode(Reply{Reply::Outcome::kDone, 1, layout})));
  }
}

}  // namespace
}  // namespace gpumem::sharing
