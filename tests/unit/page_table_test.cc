#include "lib/backing/page_table.h"

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "tests/unit/fake_backend.h"
#include "tests/unit/fake_timeline.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kPage = FakePageMapper::kGranularity;

// The parameter is the first address.
class PageTableTest : public testing::TestWithParam<Address> {
 protected:
  ~PageTableTest() override { ExpectAgreement(); }

  static Range Slots(std::size_t first, std::size_t count = 1) {
    return {At(first), At(first + count)};
  }
  static Address At(std::size_t slot) { return GetParam() + slot * kPage; }

  // The table, the mapper and whoever hears the events all know the same.
  void ExpectAgreement() const {
    EXPECT_TRUE(table.IsConsistent());
    EXPECT_EQ(table.bytes(), mapper.physical_bytes);
    std::set<Address> mapped;
    for (const auto& [address, mapping] : mapper.mappings) {
      mapped.insert(address);
      EXPECT_EQ(table.VacantWithin(mapping.range), Ranges());
    }
    EXPECT_EQ(acquired, mapped);
  }

  FakePageMapper mapper;
  std::set<Address> acquired;
  const MemoryEvents events = {
      .on_acquire = [this](Range range) { EXPECT_TRUE(acquired.insert(range.begin).second); },
      .on_release = [this](Range range) { EXPECT_EQ(acquired.erase(range.begin), 1u); }};
  PageTable table{mapper, events};
  const std::shared_ptr<FakeTimeline> work = std::make_shared<FakeTimeline>();
  const std::shared_ptr<Backend> peer = std::make_shared<FakeBackend>();
};

INSTANTIATE_TEST_SUITE_P(, PageTableTest, testing::Values(Address{kGiB}, 0xFF00'0000'0000'0000),
                         [](const auto& info) { return info.index == 0 ? "Low" : "TopBitsSet"; });

TEST_P(PageTableTest, ListsWholePagesAndVacantAddresses) {
  table.Create(Slots(1)).value();
  table.Create(Slots(3, 2)).value();
  EXPECT_EQ(table.PagesWithin(Slots(0, 8)), (Ranges{Slots(1), Slots(3, 2)}));
  EXPECT_EQ(table.PagesWithin(Slots(0, 4)), Ranges{Slots(1)});
  EXPECT_EQ(table.VacantWithin(Slots(0, 8)), (Ranges{Slots(0), Slots(2), Slots(5, 3)}));
  EXPECT_TRUE(*table.Release(At(1)));
  EXPECT_EQ(table.VacantWithin(Slots(0, 4)), Ranges{Slots(0, 3)});
}

TEST_P(PageTableTest, AMovedPageKeepsItsOldAddressUntilTheWorkHasFinished) {
  table.Create(Slots(0)).value();
  table.Move(At(0), At(4), {work->Step()}).value();
  EXPECT_EQ(work->polls, 0);
  table.UnmapOldAddresses().value();
  EXPECT_EQ(mapper.mappings.at(At(0)).page, mapper.mappings.at(At(4)).page);
  EXPECT_EQ(table.PagesWithin(Slots(0, 5)), Ranges{Slots(4)});
  EXPECT_EQ(table.VacantWithin(Slots(0, 5)), Ranges{Slots(1, 3)});
  EXPECT_EQ(table.bytes(), kPage);

  work->FinishAll();
  table.UnmapOldAddresses().value();
  EXPECT_EQ(table.VacantWithin(Slots(0, 5)), Ranges{Slots(0, 4)});
}

TEST_P(PageTableTest, APageMovedTwiceIsReleasedOnlyAfterBothOldAddresses) {
  const Point first = work->Step();
  table.Create(Slots(0)).value();
  table.Move(At(0), At(1), {first}).value();
  table.Move(At(1), At(2), {work->Step()}).value();
  EXPECT_FALSE(*table.Release(At(2)));

  work->FinishUpTo(first.tick);
  table.UnmapOldAddresses().value();
  EXPECT_EQ(table.VacantWithin(Slots(0, 3)), Ranges{Slots(0)});
  EXPECT_FALSE(*table.Release(At(2)));
  ExpectAgreement();

  work->FinishAll();
  table.UnmapOldAddresses().value();
  EXPECT_TRUE(*table.Release(At(2)));
  EXPECT_TRUE(mapper.pages.empty());
}

TEST_P(PageTableTest, AStalledStreamKeepsOnlyItsOwnOldAddresses) {
  table.Create(Slots(0)).value();
  table.Create(Slots(1)).value();
  table.Move(At(0), At(2), {work->Step()}).value();
  table.Move(At(1), At(3), {}).value();
  table.UnmapOldAddresses().value();
  EXPECT_EQ(table.VacantWithin(Slots(0, 4)), Ranges{Slots(1)});
}

TEST_P(PageTableTest, ABackendThatCannotMapTwiceGetsANewPageAndNeedsNoRoomForIt) {
  mapper.maps_twice = false;
  mapper.capacity = kPage;
  table.Create(Slots(0)).value();
  table.Move(At(0), At(1), {}).value();
  EXPECT_EQ(table.VacantWithin(Slots(0, 2)), Ranges{Slots(0)});
  EXPECT_TRUE(*table.Release(At(1)));
}

TEST_P(PageTableTest, ABackendThatCannotMapTwiceKeepsTrueBooksIfAMoveFails) {
  mapper.maps_twice = false;
  for (int call = 1; call <= 3; ++call) {  // Unmap, create and map.
    if (!table.HasPageAt(At(0))) table.Create(Slots(0)).value();
    mapper.failing_call = mapper.calls + call;
    EXPECT_EQ(table.Move(At(0), At(1), {}).code(), ErrorCode::kDriver);
    EXPECT_FALSE(table.HasPageAt(At(1)));
    ExpectAgreement();
  }
}

TEST_P(PageTableTest, EachDriverCallCanFailAndBeTriedAgain) {
  table.SetPeerAccess(peer, true).value();
  const auto release = [&](std::size_t slot) {
    const Result<bool> released = table.Release(At(slot));
    return released && *released;
  };
  const std::vector<std::function<bool()>> steps = {
      [&] { return table.Create(Slots(0)).ok(); },
      [&] { return table.Create(Slots(1, 2)).ok(); },
      [&] { return table.Move(At(0), At(4), {Now(work)}).ok(); },
      [&] { return table.Move(At(1), At(5), {work->Step()}).ok(); },
      [&] { return table.Move(At(4), At(8), {work->Step()}).ok(); },
      [&] {
        work->FinishAll();
        return table.UnmapOldAddresses().ok();
      },
      [&] { return release(5); },
      [&] { return release(8); }};
  for (const auto& step : steps) ASSERT_TRUE(step());

  for (int call = 1, all_calls = mapper.calls; call <= all_calls; ++call) {
    SCOPED_TRACE(call);
    mapper.failing_call = mapper.calls + call;
    int failures = 0;
    for (const auto& step : steps) {
      const Ranges before = table.PagesWithin(Slots(0, 9));
      if (step()) continue;
      ++failures;
      EXPECT_EQ(table.PagesWithin(Slots(0, 9)), before);
      ExpectAgreement();
      ASSERT_TRUE(step());
    }
    EXPECT_EQ(failures, 1);
    ASSERT_TRUE(mapper.pages.empty());
  }
}

TEST_P(PageTableTest, APeerReachesPresentNewAndMovedPagesUntilItIsRevoked) {
  const auto reaches = [&](std::size_t slot) {
    return mapper.mappings.at(At(slot)).peers.contains(peer.get());
  };
  table.Create(Slots(0)).value();
  table.SetPeerAccess(peer, true).value();
  table.SetPeerAccess(peer, true).value();
  table.Create(Slots(1)).value();
  table.Move(At(1), At(2), {work->Step()}).value();
  EXPECT_TRUE(reaches(0) && reaches(1) && reaches(2));

  table.SetPeerAccess(peer, false).value();
  table.Create(Slots(3)).value();
  EXPECT_FALSE(reaches(0) || reaches(2) || reaches(3));
}

TEST_P(PageTableTest, AbandonReportsOldAddressesTooAndUnmapsNothing) {
  table.Create(Slots(0)).value();
  table.Move(At(0), At(1), {work->Step()}).value();
  const std::set<Address> before = acquired;
  table.Abandon();
  EXPECT_TRUE(acquired.empty());
  EXPECT_EQ(mapper.mappings.size(), 2u);
  acquired = before;
}

}  // namespace
}  // namespace usmm::internal
