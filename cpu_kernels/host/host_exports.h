// What the functions that ctypes calls have in common. No exception may leave them.
#pragma once

#include <new>

#define JEMBED_EXPORT extern "C" __attribute__((visibility("default")))

namespace jembed {

// Returns whether there was memory enough.
template <typename Work>
bool Allocating(Work work) {
  try {
    work();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

template <typename T>
T* New() {
  T* made = nullptr;
  Allocating([&] { made = new T; });
  return made;
}

}  // namespace jembed
