// Reference-counted page ids.
#pragma once

#include <cstdint>
#include <numeric>
#include <ranges>
#include <span>
#include <vector>

namespace ropewalk::cache {

class PagePool {
 public:
  explicit PagePool(int32_t size) : users_(size), free_(size) {
    std::iota(free_.rbegin(), free_.rend(), 0);
  }

  int32_t size() const { return static_cast<int32_t>(users_.size()); }
  int32_t free() const { return static_cast<int32_t>(free_.size()); }
  int32_t Users(int32_t page) const { return users_[page]; }
  bool IsShared(int32_t page) const { return users_[page] > 1; }

  // Needs a free page. The latest freed comes first, so little memory is ever touched.
  int32_t Take() {
    const int32_t page = free_.back();
    free_.pop_back();
    users_[page] = 1;
    return page;
  }

  void Share(std::span<const int32_t> pages) {
    for (const int32_t page : pages) ++users_[page];
  }

  // Gives back `count` pages of a list, and removes them from it.
  void Release(std::vector<int32_t>& pages, size_t first, size_t count) {
    for (const int32_t page : std::span(pages).subspan(first, count) | std::views::reverse) {
      if (--users_[page] == 0) free_.push_back(page);
    }
    pages.erase(pages.begin() + first, pages.begin() + first + count);
  }

 private:
  std::vector<int32_t> users_;
  std::vector<int32_t> free_;
};

}  // namespace ropewalk::cache
