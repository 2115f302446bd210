# usmm_objects holds all the code. The library exports its public part, and tests of the inner
# parts link the objects themselves.
add_library(usmm_objects OBJECT
  adapters/adapter.cc
  arena/arena.cc
  arena/grow.cc
  arena/lane.cc
  arena/lane_store.cc
  arena/lane_table.cc
  arena/live_ledger.cc
  arena/owner_map.cc
  arena/reclaim.cc
  arena/refill.cc
  backing/address_space.cc
  backing/driver_memory.cc
  backing/heap.cc
  backing/idle_memory.cc
  backing/page_plan.cc
  backing/page_table.cc
  backing/pages.cc
  backing/slabs.cc
  base/biased_lock.cc
  base/blocking_thread.cc
  base/host_memory.cc
  base/mutex.cc
  base/result.cc
  base/settings.cc
  base/system.cc
  base/text.cc
  base/thread_probe.cc
  c_api/blocks.cc
  c_api/devices.cc
  c_api/errors.cc
  c_api/graph_pools.cc
  c_api/pools.cc
  diagnostics/canaries.cc
  diagnostics/guard.cc
  diagnostics/leak_list.cc
  driver/driver_allocator.cc
  driver/driver_source.cc
  front/advice.cc
  front/device.cc
  front/device_state.cc
  front/disposal.cc
  front/fill.cc
  front/graph_pool.cc
  front/imports.cc
  front/locate.cc
  front/memory.cc
  front/open_device.cc
  front/outside_blocks.cc
  front/parked_frees.cc
  front/plain_frees.cc
  front/pool.cc
  front/pool_factory.cc
  front/pool_state.cc
  front/pool_upkeep.cc
  front/process.cc
  front/running_out.cc
  front/sharing.cc
  front/stream.cc
  front/transfer.cc
  front/validation.cc
  placement/block_index.cc
  placement/blocks.cc
  placement/placement.cc
  placement/range_set.cc
  placement/size_cache.cc
  strategy/block_registry.cc
  streams/capture_followers.cc
  streams/capture_group.cc
  streams/device_captures.cc
  streams/device_streams.cc
  streams/device_work.cc
  streams/fences.cc
  streams/stream_key.cc
  streams/stream_state.cc
  streams/stream_timeline.cc
  streams/thread_fences.cc
  streams/timeline.cc)
target_include_directories(usmm_objects PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR})
target_compile_definitions(usmm_objects PRIVATE USMM_VERSION="${PROJECT_VERSION}")
target_compile_options(usmm_objects PRIVATE -fno-semantic-interposition)
# Packing the fast path's small stores into vectors defeats the forwarding of stores to loads.
set_source_files_properties(front/memory.cc front/pool.cc arena/arena.cc arena/lane.cc
  PROPERTIES COMPILE_OPTIONS -fno-tree-slp-vectorize)
target_link_libraries(usmm_objects PUBLIC
  absl::btree absl::cleanup absl::flat_hash_map absl::flat_hash_set
  absl::function_ref absl::hash absl::inlined_vector absl::int128
  absl::str_format absl::strings Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(usmm_objects PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)

if(USMM_SHARED)
  add_library(usmm SHARED)
  # Exit and fork handlers point into the library, so it must never be unloaded.
  target_link_options(usmm PRIVATE LINKER:-z,nodelete)
  # The library's calls to itself, such as the C API's, then skip the PLT.
  target_link_options(usmm PRIVATE LINKER:-Bsymbolic-functions)
  target_link_options(usmm PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  set_target_properties(usmm PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
else()
  add_library(usmm STATIC)
endif()
add_library(usmm::usmm ALIAS usmm)
target_link_libraries(usmm PRIVATE $<BUILD_INTERFACE:usmm_objects>)
target_include_directories(usmm PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(usmm PUBLIC cxx_std_17)
set_target_properties(usmm PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_subdirectory(trace)
