// A page mapper that only keeps books, and fails the test on a call that a driver would refuse.
#ifndef USMM_TESTS_UNIT_FAKE_PAGE_MAPPER_H_
#define USMM_TESTS_UNIT_FAKE_PAGE_MAPPER_H_

#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>

#include "lib/base/range.h"
#include "tests/unit/print.h"
#include "usmm/backend.h"

namespace usmm::internal {

class FakePageMapper final : public PageMapper {
 public:
  static constexpr std::size_t kGranularity = 2 * kMiB;

  struct Physical {
    std::size_t bytes = 0;
    bool was_mapped = false;
  };
  struct Mapping {
    Range range;
    Page page = 0;
    std::set<const Backend*> peers = {};
  };

  std::size_t granularity() const override { return kGranularity; }
  bool recommended() const override { return is_recommended; }
  bool can_map_twice() const override { return maps_twice; }

  Result<Page> Create(std::size_t bytes) override {
    if (Fails()) return Failure();
    if (physical_bytes + bytes > capacity) return Error(ErrorCode::kOutOfMemory, "full");
    EXPECT_EQ(bytes % kGranularity, 0u);
    physical_bytes += bytes;
    pages[++last_page_] = {bytes};
    return last_page_;
  }

  void Release(Page page, std::size_t bytes) override {
    EXPECT_EQ(pages.at(page).bytes, bytes);
    for (const auto& [address, mapping] : mappings) EXPECT_NE(mapping.page, page);
    physical_bytes -= bytes;
    pages.erase(page);
  }

  // Each reservation begins where the last one ended, as a driver's may.
  Result<void*> Reserve(std::size_t bytes, std::size_t alignment) override {
    if (Fails()) return Failure();
    if (bytes > largest_reservation) return Error(ErrorCode::kOutOfMemory, "no addresses");
    const Address begin = AlignUp(next_address_, alignment);
    next_address_ = begin + bytes;
    reservations[begin] = bytes;
    reserved_bytes += bytes;
    return ToPointer(begin);
  }

  void Unreserve(void* address, std::size_t bytes) override {
    EXPECT_EQ(reservations.at(ToAddress(address)), bytes);
    EXPECT_FALSE(AnyMapped({ToAddress(address), ToAddress(address) + bytes}));
    reservations.erase(ToAddress(address));
    reserved_bytes -= bytes;
  }

  Result<void> Map(void* address, std::size_t bytes, Page page) override {
    if (Fails()) return Failure();
    const Range range = {ToAddress(address), ToAddress(address) + bytes};
    Physical& physical = pages.at(page);
    EXPECT_EQ(physical.bytes, bytes);
    EXPECT_TRUE(maps_twice || !physical.was_mapped);
    EXPECT_FALSE(AnyMapped(range));
    physical.was_mapped = true;
    mappings[range.begin] = {range, page};
    return {};
  }

  Result<void> Unmap(void* address, std::size_t bytes) override {
    if (Fails()) return Failure();
    EXPECT_EQ(mappings.at(ToAddress(address)).range.size(), bytes);
    mappings.erase(ToAddress(address));
    return {};
  }

  Result<void> SetPeerAccess(void* address, std::size_t, Backend& peer, bool allowed) override {
    if (Fails()) return Failure();
    std::set<const Backend*>& peers = mappings.at(ToAddress(address)).peers;
    peers.erase(&peer);
    if (allowed) peers.insert(&peer);
    return {};
  }

  bool AnyMapped(Range range) const {
    return std::ranges::any_of(
        mappings, [&](const auto& entry) { return entry.second.range.Overlaps(range); });
  }

  bool is_recommended = true;
  bool maps_twice = true;
  std::size_t capacity = kUnlimited;
  std::size_t largest_reservation = kUnlimited;
  // Of the calls that can fail, counted from 1.
  int calls = 0;
  int failing_call = 0;

  std::map<Page, Physical> pages;
  std::map<Address, Mapping> mappings;
  std::map<Address, std::size_t> reservations;
  std::size_t physical_bytes = 0;
  std::size_t reserved_bytes = 0;

 private:
  bool Fails() { return ++calls == failing_call; }
  static Error Failure() { return {ErrorCode::kDriver, "injected"}; }

  Page last_page_ = 0;
  Address next_address_ = 1024 * kGiB;
};

}  // namespace usmm::internal

#endif  // USMM_TESTS_UNIT_FAKE_PAGE_MAPPER_H_
