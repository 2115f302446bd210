// Living with a host heap that can fail at any allocation.
//
// A step that changes state first secures the memory that it needs, so that std::bad_alloc leaves
// everything as it was. Abseil's maps and sets are left broken by a failed insertion, so the
// library uses the standard ones, whose nodes can also be allocated ahead.
#ifndef USMM_LIB_BASE_HOST_HEAP_H_
#define USMM_LIB_BASE_HOST_HEAP_H_

#include <algorithm>
#include <cstddef>
#include <new>

namespace usmm::internal {

// Runs `step`, and returns false if the heap failed under it. For frees and destructors, which must
// not fail, and for work that can as well be done later.
template <typename Step>
bool IfHeapAllows(const Step& step) {
  try {
    step();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

// Whether `call` returned true, or a Result that holds no error. A failure of the heap counts as
// any other.
template <typename Call>
bool Succeeds(const Call& call) {
  bool succeeded = false;
  IfHeapAllows([&] { succeeded = static_cast<bool>(call()); });
  return succeeded;
}

// Lets a vector reach `size` with no further allocation, in amortised constant time.
template <typename Vector>
void ReserveFor(Vector& vector, std::size_t size) {
  if (size > vector.capacity()) vector.reserve(std::max(size, 2 * vector.capacity()));
}

// A node to fill in and insert into a standard map or set, which then allocates nothing.
template <typename Container>
typename Container::node_type NewNode() {
  Container container;
  container.insert(typename Container::value_type());
  return container.extract(container.begin());
}

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_HOST_HEAP_H_
