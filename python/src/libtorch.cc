#include "python/src/libtorch.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <exception>
#include <stdexcept>

namespace usmm::python {
namespace {

// An object's vtable pointer skips the offset to its top and its type_info.
constexpr std::size_t kVtableHeader = 2;
// Several times the size of a c10::Error, so that it may grow.
constexpr std::size_t kErrorStorage = 1024;

template <typename T>
void Find(T& found, const std::string& name) {
  // The search covers its dependencies too: c10, c10_cuda and the CUDA runtime.
  void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) throw std::runtime_error("this build of PyTorch is not for CUDA");
  found = reinterpret_cast<T>(dlsym(library, name.c_str()));
  if (found == nullptr) {
    throw std::runtime_error("this version of PyTorch is not supported: it has no " + name);
  }
}

}  // namespace

LibTorch::LibTorch(const Overrides& overrides) {
  Find(cuda_memcpy_async, "cudaMemcpyAsync");
  Find(cuda_memcpy_peer_async, "cudaMemcpyPeerAsync");
  Find(current_device_, "_ZN3c104cuda14current_deviceEv");
  Find(current_stream_, "_ZN3c104cuda20getCurrentCUDAStreamEa");
  Find(handle_, "_ZNK3c104cuda10CUDAStream6streamEv");
  Find(construct_error_,
       "_ZN3c105ErrorC1ENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
       "St10shared_ptrIKNS_9LazyValueIS6_EEEPKv");
  Find(out_of_memory_type_, "_ZTIN3c1016OutOfMemoryErrorE");
  Find(current_allocator_, "_ZN3c104cuda20CUDACachingAllocator9allocatorE");
  Find(set_allocator_, "_ZN3c1012SetAllocatorENS_10DeviceTypeEPNS_9AllocatorEh");

  const std::string pluggable = "5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator";
  void** vtable = nullptr;
  Find(vtable, "_ZTVN" + pluggable + "E");
  Dl_info info;
  void* symbol = nullptr;
  if (dladdr1(static_cast<void*>(vtable), &info, &symbol, RTLD_DL_SYMENT) != 0 &&
      symbol != nullptr) {
    vtable_.assign(vtable, vtable + static_cast<ElfW(Sym)*>(symbol)->st_size / sizeof(void*));
  }

  // A slot is known by the function in it, so the order of the virtual functions does not matter.
  const auto replace = [&](const char* method, auto* replacement, const char* prefix = "_ZN") {
    void* original = nullptr;
    Find(original, prefix + pluggable + method);
    if (std::ranges::count(vtable_, original) != 1) {
      throw std::runtime_error(std::string("PyTorch's allocator has no virtual ") + method);
    }
    *std::ranges::find(vtable_, original) = reinterpret_cast<void*>(replacement);
  };
  replace("8allocateEm", overrides.allocate);
  replace("9raw_allocEm", overrides.raw_alloc);
  replace("21raw_alloc_with_streamEmP11CUstream_st", overrides.raw_alloc_with_stream);
  replace("10raw_deleteEPv", overrides.raw_delete);
  replace("11raw_deleterEv", overrides.raw_deleter, "_ZNK");  // K means const.
  replace("9cacheInfoEaPm", overrides.cache_info);
  replace("12recordStreamERKN3c107DataPtrENS3_4cuda10CUDAStreamE", overrides.record_stream);
  replace("16enablePeerAccessEaa", overrides.enable_peer_access);
  replace("11memcpyAsyncEPviPKvimP11CUstream_stb", overrides.memcpy_async);
}

void LibTorch::Subclass() const {
  void* const allocator = *current_allocator_;
  *static_cast<void* const**>(allocator) = &vtable_[kVtableHeader];
  // torch.accelerator reads this second registry, which would still name the native allocator.
  set_allocator_(kCudaDeviceType, allocator, 0);
}

void LibTorch::ThrowOutOfMemory(const std::string& message) const {
  // OutOfMemoryError adds nothing to Error but its type, which is all that a catch looks at.
  void* const error = abi::__cxa_allocate_exception(kErrorStorage);
  construct_error_(error, message, nullptr, nullptr);
  abi::__cxa_throw(error, out_of_memory_type_,
                   [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
}

}  // namespace usmm::python
