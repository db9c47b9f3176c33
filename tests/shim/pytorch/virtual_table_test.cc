#include "shim/pytorch/virtual_table.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <fstream>
#include <iterator>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/dynamic_symbols.h"
#include "shim/pytorch/elf_symbols.h"

namespace gpumem::pytorch {
namespace {

std::string PathOf(const std::string& variant) {
  return FAKES_FOLDER "/libfake_allocator_" + variant + ".so";
}

struct Fake {
  explicit Fake(const std::string& variant) {
    void* library = dlopen(PathOf(variant).c_str(), RTLD_NOW | RTLD_LOCAL);
    NativeAllocator* (*create)() = nullptr;
    EXPECT_TRUE(BindSymbol(library, "NewAllocator", create));
    EXPECT_TRUE(BindSymbol(library, "CallRawAlloc", call_raw_alloc));
    allocator = create();
  }

  NativeAllocator* allocator;
  void* (*call_raw_alloc)(NativeAllocator*, size_t) = nullptr;
};

std::string WhyNotRecognised(const std::string& variant) {
  return std::string(PatchedTable::Prepare(*Fake(variant).allocator, {}).status().message());
}

TEST(VirtualTable, FindsSlotsByNameWhereverTheyAre) {
  const Fake fake("KNOWN");
  ASSERT_TRUE(IsNative(*fake.allocator));
  static int replaced = 0;
  auto table = PatchedTable::Prepare(
      *fake.allocator, {.raw_alloc = [](NativeAllocator*, size_t) -> void* { return &replaced; }});
  ASSERT_EQ(table.status(), absl::OkStatus());
  EXPECT_EQ(fake.call_raw_alloc(fake.allocator, 8), reinterpret_cast<void*>(8));

  table->Install(*fake.allocator);
  EXPECT_EQ(fake.call_raw_alloc(fake.allocator, 8), &replaced);
  EXPECT_EQ(table->originals().raw_alloc(fake.allocator, 8), reinterpret_cast<void*>(8));
  EXPECT_TRUE(IsNative(*fake.allocator));
}

TEST(VirtualTable, RefusesAnUnknownMethod) {
  EXPECT_EQ(WhyNotRecognised("NEW_METHOD"), "its resizeInPlace is not known");
}

TEST(VirtualTable, RefusesAMethodWithOtherParameters) {
  EXPECT_EQ(WhyNotRecognised("NEW_SIGNATURE"), "its cacheInfo is not known");
}

TEST(VirtualTable, RefusesAStrippedLibrary) {
  EXPECT_EQ(WhyNotRecognised("STRIPPED"), PathOf("STRIPPED") + ": it has no symbol table");
}

TEST(VirtualTable, AnotherClassIsNotNative) {
  const std::runtime_error other("");
  EXPECT_FALSE(IsNative(*reinterpret_cast<const NativeAllocator*>(&other)));
}

TEST(ElfSymbols, ADamagedFileGivesAnErrorOrOnlyMatchingNames) {
  std::ifstream file(PathOf("KNOWN"));
  const std::string image{std::istreambuf_iterator<char>(file), {}};
  ASSERT_EQ(ParseElfSymbols(image, "9raw_allocEm")->size(), 1U);
  EXPECT_FALSE(ParseElfSymbols(image.substr(0, image.size() - 1), "9raw_allocEm").ok());
  EXPECT_FALSE(ParseElfSymbols("", "9raw_allocEm").ok());

  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): must be repeatable.
  for (int round = 0; round < 300; ++round) {
    std::string damaged = image;  // The tables are at the end.
    for (int i = 0; i < 100; ++i) damaged[image.size() - 1 - random() % 4096] = '\xff';
    const auto symbols = ParseElfSymbols(damaged, "9raw_allocEm");
    // Damage can join two names, so there may be more than one.
    for (const ElfSymbol& symbol : symbols.value_or(std::vector<ElfSymbol>())) {
      EXPECT_NE(symbol.name.find("9raw_allocEm"), std::string::npos);
    }
  }
}

}  // namespace
}  // namespace gpumem::pytorch
