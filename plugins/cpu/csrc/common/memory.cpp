// A fresh result is written once, and in pages of 4 KB the faults take longer than the kernel. As NumPy does, ask Linux
// for huge pages under a large one.

#include <sys/mman.h>

#include "common/export.h"

namespace {

void advise_huge_pages([[maybe_unused]] int64_t address, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t HUGE_PAGE = 1 << 21;
  const int64_t begin = ceil_div(address, HUGE_PAGE) * HUGE_PAGE, end = (address + bytes) / HUGE_PAGE * HUGE_PAGE;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

EXPORT(advise_huge_pages)
