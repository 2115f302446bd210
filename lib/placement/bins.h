// Sorts free ranges by size: 32 bins to each power of two, and two levels of bitmap that find the
// next occupied bin in a few instructions.
#ifndef USMM_LIB_PLACEMENT_BINS_H_
#define USMM_LIB_PLACEMENT_BINS_H_

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "lib/base/range.h"

namespace usmm::internal {

// Every size and address in a Placement is a multiple of this.
inline constexpr std::size_t kSmallestUnit = 64;

class BinMap {
  static constexpr int kFineBits = 5;
  static constexpr unsigned kWords = ((kAddressBits + 2) << kFineBits) / 64;

 public:
  static constexpr unsigned kBins = kWords * 64;
  static constexpr unsigned kNoBin = kBins;

  // The size's exponent and the bits after its leading one, as in a float.
  static unsigned BinOf(std::size_t size) {
    const int shift = 63 - __builtin_clzll(size) - kFineBits;
    return (shift << kFineBits) + static_cast<unsigned>(size >> shift);
  }

  void Set(unsigned bin) {
    words_[bin / 64] |= std::uint64_t{1} << (bin % 64);
    summary_ |= std::uint64_t{1} << (bin / 64);
  }

  // No branch, because no predictor could learn this one. Unless `empty`, `bin` may be any number.
  void ClearIf(unsigned bin, bool empty) {
    words_[bin / 64 % words_.size()] &= ~(std::uint64_t{empty} << (bin % 64));
  }

  bool IsSet(unsigned bin) const { return (words_[bin / 64] >> (bin % 64) & 1) != 0; }

  // The first occupied bin from `bin` up.
  unsigned Next(unsigned bin) {
    if (const std::uint64_t here = words_[bin / 64] >> (bin % 64); here != 0) {
      return bin + __builtin_ctzll(here);
    }
    for (std::uint64_t above = summary_ & (~std::uint64_t{1} << (bin / 64)); above != 0;
         above &= above - 1) {
      const unsigned word = __builtin_ctzll(above);
      if (words_[word] != 0) return word * 64 + __builtin_ctzll(words_[word]);
      summary_ &= ~(std::uint64_t{1} << word);
    }
    return kNoBin;
  }

 private:
  std::uint64_t summary_ = 0;  // The words that may be occupied. Next corrects it.
  std::array<std::uint64_t, std::bit_ceil(kWords + 1)> words_ = {};
};

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_BINS_H_
